"""`fuse`: the Python loops that people already have become scans."""
