"""`prepare`: the tokenizer and the token stores, without an accelerator."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mlm_tpu import signals, storage
from mlm_tpu.commands.data_stats import describe_data, draw_length_histogram, warn_about_data
from mlm_tpu.commands.stages.inputs import inputs_for_writing
from mlm_tpu.commands.stages.run_plan import plan_run, write_manifest_and_tokenizer
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import UserError
from mlm_tpu.runs.folder import CHOOSE_ANOTHER_FOLDER
from mlm_tpu.runs.lock import lock_run
from mlm_tpu.store.building.workers import EVERY_CORE, Workers


def prepare(config: Config, workers: Workers = EVERY_CORE) -> list[str]:
    """Returns the lines to print."""
    with _without_restart_advice(), ExitStack() as exit_stack:
        if config.cluster.coordinator:
            from mlm_tpu.commands.stages import hosts  # It imports JAX, through which the hosts talk.

            hosts.start(config.replace({"train.platform": "auto"}))
            plan = hosts.plan_together(config, exit_stack, restart=False, workers=workers)
        else:
            exit_stack.enter_context(signals.handling(signals.stop_at_once, signal.SIGTERM))
            exit_stack.enter_context(lock_run(storage.locate(config.output_dir)))
            plan = plan_run(inputs_for_writing(config), workers)
        is_leader = not config.cluster.process_id
        if is_leader and not plan.inputs.resumed:
            write_manifest_and_tokenizer(plan)

    warn_about_data(plan)
    train = plan.dataset.train
    stores = ", ".join(map(str, train.store.folders))
    return [
        *describe_data(plan),
        *draw_length_histogram(train.histogram()),
        f"The tokenizer is in {plan.inputs.folder.tokenizer}, and the store in {stores}",
    ]


@contextmanager
def _without_restart_advice() -> Iterator[None]:
    """The stages that `prepare` shares with `train` suggest a flag that only `train` has."""
    try:
        yield
    except UserError as error:
        if CHOOSE_ANOTHER_FOLDER not in str(error):
            raise
        remedy = "Choose another output_dir. Any run with the same data and tokenizer finds the store in the cache."
        raise UserError(str(error).replace(CHOOSE_ANOTHER_FOLDER, remedy)) from None
