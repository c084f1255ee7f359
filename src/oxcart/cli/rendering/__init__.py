"""Tables and screens. These load rich, which most commands do without."""
