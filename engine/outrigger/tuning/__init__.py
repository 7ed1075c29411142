"""The ZeRO tuner: a model of memory, short real trials, and the search that joins them."""
