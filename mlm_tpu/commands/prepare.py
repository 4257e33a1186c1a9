"""`prepare`: the tokenizer and the stores, without an accelerator."""

from contextlib import ExitStack

from mlm_tpu import storage
from mlm_tpu.commands.claim import claim, locked
from mlm_tpu.commands.data_stats import account, length_histogram, warn_about_data
from mlm_tpu.config.schema import Config


def prepare(config: Config) -> list[str]:
    with ExitStack() as held:
        if config.cluster.coordinator:
            from mlm_tpu.jobs import hosts  # It brings in JAX, through which the hosts talk.

            hosts.start(config.replace({"train.platform": "auto"}))
            job = hosts.claim_together(config, held, restart=False)
        else:
            held.enter_context(locked(storage.locate(config.output_dir)))
            job = claim(config)
        if not job.earlier and not config.cluster.process_id:
            job.run.write(job.manifest, job.tokenizer)
    warn_about_data(job)
    stores = ", ".join(map(str, job.train_records.store.folders))
    return [
        *account(job),
        *length_histogram(job),
        f"The tokenizer is in {job.run.tokenizer}, and the store in {stores}",
    ]
