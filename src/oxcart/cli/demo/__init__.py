"""The two apps of `oxcart demo`."""
