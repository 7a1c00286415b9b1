"""Which steps each row takes: layouts, flags and packed input."""
