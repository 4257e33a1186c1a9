"""Fine-tuning on real labelled data through the installed command, beside PyTorch or a published score.

    python -m benchmarks.fine_tuning banking77 | wnut17 | scitldr | flip_gb1

Each side is held to one core, and its time is the CPU time of its whole process: start, compiling, test and export.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers

from benchmarks.corpora import corpus
from benchmarks.sides import trainer
from benchmarks.sides.trainer import Recipe

COMMAND = str(Path(sys.executable).with_name("mlm-tpu"))
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ESM2 = "facebook/esm2_t6_8M_UR50D"
T5 = "google-t5/t5-small"
SEEDS = {"banking77": [0], "wnut17": [0, 1, 2]}  # Entity F1 on a thousand entities varies by a point between seeds.
PUBLISHED_GB1 = 0.818  # Schmirler et al. 2024: a small network on the mean embeddings of the frozen model
MAX_NEW_TOKENS = 64


def run(*command: str) -> tuple[str, float]:
    """What it prints, and its CPU seconds."""

    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = cpu_seconds()
    with tempfile.TemporaryDirectory() as programs:  # Nothing is compiled beforehand.
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": programs}
        printed = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    return printed, cpu_seconds() - before


def train(folder: Path, *overrides: str) -> tuple[dict[str, Any], float]:
    _, seconds = run(COMMAND, "train", "finetune", f"output_dir={folder}", *overrides)
    return json.loads((folder / "summary.json").read_text()), seconds


def beside_trainer(folder: Path, recipes: list[Recipe], metric: str, *overrides: str) -> None:
    """`overrides` give as many tokens per step as make about the Trainer's examples per step."""
    ours = []
    theirs = []
    for recipe in recipes:
        output = folder / str(recipe.seed)
        summary, our_seconds = train(
            output,
            f"model.init_from={recipe.model}",
            f"objective.name={recipe.task}",
            f"data={{train: {recipe.train}, test: {recipe.test}, holdout: 0}}",
            f"optimizer={{lr: {recipe.lr}, weight_decay: {recipe.weight_decay}}}",
            f"train.epochs={recipe.epochs}",
            f"seed={recipe.seed}",
            *overrides,
        )
        printed, their_seconds = run(sys.executable, "-m", trainer.__name__, json.dumps(asdict(recipe)))
        ours.append(summary[f"test_{metric}"])
        theirs.append(json.loads(printed.splitlines()[-1]))
        rescored = trainer.score(recipe, str(output / "hf"))
        print(
            f"Seed {recipe.seed}, {metric}: ours {ours[-1]:.4f} in {summary['steps']} steps and {our_seconds:.0f} s, "
            f"rescored in PyTorch {rescored:.4f}; Trainer {theirs[-1]:.4f} in {their_seconds:.0f} s",
            flush=True,
        )
    print(f"Mean {metric}: ours {fmean(ours):.4f}, Trainer {fmean(theirs):.4f}")


def banking77(folder: Path) -> None:
    files = [str(corpus(f"labelled/banking77/{split}.csv")) for split in ("train", "test")]
    recipes = [Recipe("classification", MINILM, *files, seed) for seed in SEEDS["banking77"]]
    beside_trainer(folder, recipes, "accuracy", "data.label=category", "batch.tokens=512")


def wnut17(folder: Path) -> None:
    files = [str(corpus(f"labelled/wnut17/{name}")) for name in ("wnut17train.conll", "emerging.test.annotated")]
    recipes = [Recipe("tagging", MINILM, *files, seed) for seed in SEEDS["wnut17"]]
    beside_trainer(folder, recipes, "f1", "batch.tokens=1024")


def scitldr(folder: Path) -> None:
    test = corpus("labelled/scitldr/test.jsonl")
    settings = [
        f"model.init_from={T5}",
        "objective={name: text_to_text, source_prefix: 'summarize: '}",
        f"data={{train: {test.with_name('train.jsonl')}, test: {test}, holdout: 0, column: source, label: target}}",
        f"batch.max_target_length={MAX_NEW_TOKENS}",
        "optimizer.lr=3e-4",
        "train.steps=100",
    ]
    printed, _ = run(COMMAND, "evaluate", "finetune", f"output_dir={folder}", *settings, "--split=test", "--json")
    before = json.loads(printed)
    after, seconds = train(folder, *settings)
    for name in ("rouge1", "rouge2", "rougeL"):
        print(f"{name}: {before[name]:.4f} before, {after[f'test_{name}']:.4f} after", flush=True)
    print(f"Training and testing took {seconds:.0f} s")

    sources = [" ".join(map(str.strip, json.loads(line)["source"])) for line in test.read_text().splitlines()]
    for beams, rows in ((1, len(sources)), (4, 64)):
        reading = ["data.column=source", f"data.max_records={rows}"]
        printed, seconds = run(COMMAND, "predict", str(folder), str(test), *reading, f"--num-beams={beams}")
        ours = [json.loads(line)["prediction"] for line in printed.splitlines()]
        theirs = generate_in_pytorch(folder / "hf", sources[:rows], beams)
        equal = sum(our == their for our, their in zip(ours, theirs, strict=True))
        print(f"{beams} beam(s), in {seconds:.0f} s: {equal} of {rows} summaries equal PyTorch's", flush=True)


@torch.no_grad()
def generate_in_pytorch(export: Path, sources: list[str], beams: int) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(export)
    by_length = sorted(set(sources), key=len)
    texts = {}
    for start in range(0, len(by_length), 16):
        some = by_length[start : start + 16]
        inputs = tokenizer([f"summarize: {text}" for text in some], padding=True, truncation=True, return_tensors="pt")
        generated = model.generate(**inputs, num_beams=beams)
        # The clean-up would rewrite the text of equal tokens, such as "as 'a'" to "as'a'".
        decoded = tokenizer.batch_decode(generated, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        texts |= dict(zip(some, decoded, strict=True))
    return [texts[source].strip() for source in sources]


def flip_gb1(folder: Path) -> None:
    file = corpus("labelled/flip_gb1/three_vs_rest.csv")
    columns = "column: sequence, label: target, split_column: [set, validation]"
    probe = f"evaluations=[{{name: gb1, kind: linear_probe, path: {file}, {columns}}}]"
    (folder / "empty.yaml").touch()
    printed, seconds = run(COMMAND, "evaluate", str(folder / "empty.yaml"), f"model.init_from={ESM2}", probe, "--json")
    spearman = json.loads(printed)["evaluations"]["gb1"]
    print(f"Linear probe: Spearman {spearman:.3f} in {seconds:.0f} s; published {PUBLISHED_GB1}", flush=True)


if __name__ == "__main__":
    experiments = {experiment.__name__: experiment for experiment in (banking77, wnut17, scitldr, flip_gb1)}
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        experiments[sys.argv[1]](Path(scratch))
