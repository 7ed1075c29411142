"""The script for a launcher: `deepspeed --hostfile HOSTS launch/train.py FLAGS`."""

import sys

import outrigger

if __name__ == "__main__":
    sys.exit(outrigger.main(["train", *sys.argv[1:]]))
