"""The commands. Each module has `main(argv)` and is imported only when it is run."""
