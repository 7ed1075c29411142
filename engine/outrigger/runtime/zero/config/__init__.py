"""The DeepSpeed config, in one direction, and without importing torch or DeepSpeed.

`reading` parses the user's file, `file_defaults` gives the settings what it says of the optimizer,
`restrictions` refuses what would make an update wrong, and `placement` writes what DeepSpeed gets.
"""
