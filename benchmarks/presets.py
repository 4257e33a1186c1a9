"""Whether the full-size presets fit their slices, by the TPU compiler. Nothing is run."""

import json
import subprocess
import sys
import time

import mlm_tpu
from benchmarks.corpora import BERT_TOKENIZER, T5_TOKENIZER, corpus, wikitext

TOKENIZERS = {
    "bert-base": BERT_TOKENIZER,
    "roberta-base": "FacebookAI/roberta-base",
    "modernbert-base": "answerdotai/ModernBERT-base",
    "t5-v1_1-small": T5_TOKENIZER,
    "t5-v1_1-base": T5_TOKENIZER,
} | dict.fromkeys(("esm2-8m", "esm2-35m", "antibody", "protein-t5", "esm1nv-oas"), "protein")
T5_3B = ["model.layers=24", "model.width=2048", "model.heads=32", "model.ffn=5120", "mesh.fsdp=64"]


def check(preset: str, tpu: str, *overrides: str) -> None:
    # Full rows of the longest bucket, which needs most memory.
    file = corpus("protein/yeast.fasta") if TOKENIZERS[preset] == "protein" else wikitext()
    data = f"data.train={file}", f"tokenizer.source={TOKENIZERS[preset]}", "batch.packing=concat"
    command, began = [sys.executable, "-m", "mlm_tpu", "plan", preset, *data, *overrides], time.monotonic()
    done = subprocess.run([*command, "--tpu", tpu, "--json"], capture_output=True, text=True)
    if not done.stdout:
        sys.exit(done.stderr)
    plan = json.loads(done.stdout)
    print(
        f"{preset} {' '.join(overrides)} on {tpu}: {plan['parameters'] / 1e6:,.0f}M parameters, "
        f"{plan['hbm_bytes'] / 2**30:.1f} of {plan['hbm_limit_bytes'] / 2**30:g} GiB in {plan['shapes'][-1]['passes']} "
        f"microbatch(es), {'fits' if plan['fits'] else 'DOES NOT FIT'} ({time.monotonic() - began:.0f} s)",
        flush=True,
    )


if __name__ == "__main__":
    for preset in sys.argv[1:] or TOKENIZERS:
        for tpu in (str(mlm_tpu.load_config(preset, ["data.train=unread"]).launch.tpu), "v5e-1"):
            check(preset, tpu)
        if preset == "t5-v1_1-base":
            check(preset, "v6e-256", "batch.tokens=1048576")
            check(preset, "v5e-64", *T5_3B)
