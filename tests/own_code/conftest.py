from pathlib import Path

BLOCKS = Path(__file__).with_name("blocks.py")


def block(name):
    return f"model.block={BLOCKS}:{name}"
