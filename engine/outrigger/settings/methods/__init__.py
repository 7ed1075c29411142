"""Each method's own settings. They stand apart from it, so that flags are checked without torch."""
