"""Matrix products, on weights that are packed once for the device."""
