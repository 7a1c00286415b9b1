"""What every part needs: errors, trees of tensors, comparison, and the state of torch."""
