"""The `mlm-tpu` command. A command's code is imported when it runs, so that `--help` and errors come at once."""

import json
import os
import sys
import traceback
from typing import Annotated, Any, Literal

import typer

import mlm_tpu
from mlm_tpu import console, storage_errors
from mlm_tpu.cli import cache, export, launch, predict, report
from mlm_tpu.cli.arguments import AsJson, ConfigName, Overrides, SliceName, read_config
from mlm_tpu.config.presets import PRESETS, preset_text
from mlm_tpu.errors import Interrupted, UserError, explain
from mlm_tpu.redaction import redact

# Exit statuses
BUG = 1
MISTAKE = 2
RUN_AGAIN = 75
CTRL_C = 130

app = typer.Typer(
    help="Pretrain and fine-tune BERT-style masked LMs and T5, from text files to a model that PyTorch loads.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(export.commands)
app.add_typer(report.commands)
app.add_typer(predict.commands)
app.add_typer(launch.commands)
app.add_typer(cache.commands)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"mlm-tpu {mlm_tpu.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def train(
    config: ConfigName,
    overrides: Overrides = None,
    restart: Annotated[bool, typer.Option("--restart", help="Set an earlier run aside and begin again.")] = False,
) -> None:
    """Tokenize, train or resume, evaluate and export."""
    loaded = read_config(config, overrides)
    from mlm_tpu.commands.train import train

    with console.on_stdout():
        train(loaded, restart=restart)


@app.command()
def prepare(
    config: ConfigName,
    overrides: Overrides = None,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many processes tokenize. Default: one per core.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Tokenize on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
) -> None:
    """Make the tokenizer and the token store, without an accelerator."""
    if ray == "":
        raise UserError("--ray has no address.\nGive HOST:PORT, or auto.")
    if workers and ray:
        raise UserError("--workers counts local processes, and --ray uses all of a cluster's cores.\nGive only one.")
    from mlm_tpu.commands.prepare import prepare
    from mlm_tpu.store.building.workers import Workers

    print("\n".join(prepare(read_config(config, overrides), Workers(workers, ray))))


@app.command()
def inspect(
    config: ConfigName,
    overrides: Overrides = None,
    records: Annotated[bool, typer.Option("--records", help="Print every training record as read, in JSON.")] = False,
    count: Annotated[int, typer.Option(min=1, help="How many examples to show.")] = 5,
) -> None:
    """Show examples as the model sees them."""
    from mlm_tpu.commands import inspect

    loaded = read_config(config, overrides)
    lines = map(json.dumps, inspect.records(loaded)) if records else inspect.examples(loaded, min(count, sys.maxsize))
    for line in lines:
        print(line)


@app.command()
def plan(config: ConfigName, overrides: Overrides = None, tpu: SliceName = None, as_json: AsJson = False) -> None:
    """Show the buckets, packing efficiency and run length. With a slice, compile for it and show the memory."""
    loaded = read_config(config, overrides)
    from mlm_tpu.commands.plan import plan
    from mlm_tpu.commands.plan_text import describe_plan
    from mlm_tpu.distributed.memory import describe_shortage

    stats = plan(loaded, tpu)
    print(json.dumps(stats) if as_json else "\n".join(describe_plan(stats)))
    if stats["fits"] is False:
        raise UserError(describe_shortage(stats["hbm_bytes"], stats["hbm_limit_bytes"]))


@app.command()
def evaluate(
    config: ConfigName,
    overrides: Overrides = None,
    split: Literal["validation", "test"] = "validation",
    as_json: AsJson = False,
) -> None:
    """Score the run's latest checkpoint (under train.best_metric, its best) or model.init_from, with evaluations."""
    loaded = read_config(config, overrides)
    from mlm_tpu.commands.evaluate import evaluate
    from mlm_tpu.tracking.printing import format_scores

    scores = evaluate(loaded, split)
    if as_json:
        print(json.dumps(scores))
        return
    step = scores.pop("step")
    evaluations = scores.pop("evaluations", {})
    if "split" in scores:
        print(f"step {step}  {scores.pop('split')} {format_scores(scores)}")
    for name, score in evaluations.items():
        print(f"step {step}  {name} {format_scores({'score': score})}")


@app.command()
def presets(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the presets, or print one to start from."""
    if name:
        print(preset_text(name), end="")
        return
    width = max(map(len, PRESETS))
    for preset in PRESETS:
        first_comment = preset_text(preset).splitlines()[0].removeprefix("# ")
        print(f"{preset:{width}}  {first_comment}")


@app.command()
def schema() -> None:
    """Print the JSON Schema of a config, for an editor."""
    from mlm_tpu.config.json_schema import config_schema

    print(json.dumps(config_schema(), indent=2))


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would warn that PyTorch is missing.
    sys.unraisablehook = _report_unraisable
    try:
        with storage_errors.explained("Cloud Storage"):  # for the requests that other libraries make
            app(prog_name="mlm-tpu")
    except (UserError, OSError) as error:
        _fail(f"Error: {explain(error)}", MISTAKE)
    except MemoryError:
        _fail(
            "Error: This machine ran out of memory.\nLower batch.tokens or the model's size, or use a larger one.",
            MISTAKE,
        )
    except Interrupted as error:
        _fail(f"{error} Run the same command to resume.", RUN_AGAIN)
    except SystemExit as ended:
        if ended.code == CTRL_C:
            _fail("", CTRL_C)
        raise
    except Exception:
        _fail(traceback.format_exc(), BUG)


def _report_unraisable(failure: Any) -> None:
    # After a failed checkpoint, which is explained already, TensorStore's other writes find nobody waiting for them.
    if "Event loop is closed" not in str(failure.exc_value):
        sys.__unraisablehook__(failure)


def _fail(message: str, status: int) -> None:
    print(redact(message), file=sys.stderr, flush=True)
    if "jax" in sys.modules:  # Without it there are no other hosts, and importing it takes seconds.
        from mlm_tpu.distributed import cluster

        cluster.leave(status)
    sys.exit(status)
