"""What `launch` refuses before a slice is paid for. No check reads a corpus or downloads a model's weights."""

import uuid
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from mlm_tpu import console, storage, storage_errors
from mlm_tpu.cache import Cache
from mlm_tpu.commands.stages import launch_inputs, launch_model, prepared
from mlm_tpu.commands.stages.branching import open_branch_point, require_parents_model
from mlm_tpu.commands.stages.checks import check_config_on_slice, check_model
from mlm_tpu.commands.stages.context import with_context
from mlm_tpu.commands.stages.inputs import another_run, without_restart_advice
from mlm_tpu.commands.stages.model import resolve_config, with_block
from mlm_tpu.commands.stages.own_code import check_block
from mlm_tpu.commands.stages.resuming import WantedPhase, check_phases_resume
from mlm_tpu.commands.stages.run_data import extra_loss_fingerprint
from mlm_tpu.commands.stages.slice_fit import require_state_fits_slice, warn_of_empty_rows
from mlm_tpu.commands.stages.sources import DataSources, choose_cache
from mlm_tpu.commands.stages.task import require_usable_tokenizer
from mlm_tpu.commands.stages.tokenizer import tokenizer_changes
from mlm_tpu.config.lengths import steps_without_data
from mlm_tpu.config.phases import last_steps_key, phases_of
from mlm_tpu.config.resolving import resolve_lr_schedule
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import in_phase
from mlm_tpu.hf.exporting import export_bytes
from mlm_tpu.models.network import Network
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.readers.hooks import Hook
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.manifest import Manifest, versions_for
from mlm_tpu.runs.resume import run_changes, with_stored_separators
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.tpu import boot_disk, hub_access
from mlm_tpu.tpu.chips import Slice
from mlm_tpu.training.checkpoint_steps import complete_steps


def check_offline(config: Config, tpu_slice: Slice) -> None:
    """The checks that need neither the cloud nor the Hub."""
    check_config_on_slice(config, tpu_slice)
    if not config.model.init_from:
        resolved = resolve_config(config, init_from=None)
        spec = launch_model.spec_without_tokenizer(resolved)
        require_state_fits_slice(resolved, Network(spec), tpu_slice)
        check_block(spec, resolved)
    warn_of_empty_rows(config, tpu_slice)
    boot_disk.warn_of_disk_limit(config)
    if "wandb" in config.train.report_to:
        _warn_of_wandb_needs(config)


def _warn_of_wandb_needs(config: Config) -> None:
    if config.launch.image:
        console.warn("train.report_to has wandb. Unless launch.image has that package, the slice will refuse to train.")
    if "WANDB_API_KEY" not in config.launch.env:
        console.warn("The workers have no login for W&B, and will train without it. Put WANDB_API_KEY in launch.env.")


def check_in_cloud(config: Config, tpu_slice: Slice) -> None:
    """The checks that ask the buckets, with this machine's login, and the Hub, with the workers' token."""
    folder = RunFolder(config.output_dir)
    with (
        without_restart_advice("Choose another output_dir."),
        storage_errors.explained(folder.path),
        hub_access.with_token_of_workers(config.launch.env),
        TemporaryDirectory() as empty_disk,  # What only this machine has cached is of no use to a worker.
    ):
        cache = Cache(Path(empty_disk), shared=choose_cache(config.data.cache_dir, folder.path).home)
        _require_writable(folder.path)
        _require_writable(cache.home)
        folder.require_no_foreign_files()
        if hub_access.uses_hub(config) and not hub_access.is_same_hub(config.launch.env):
            console.warn("The data, tokenizer and model are not checked: launch.env gives the workers another Hub.")
            return
        _check_run(config, tpu_slice, folder, cache)


def _check_run(config: Config, tpu_slice: Slice, folder: RunFolder, cache: Cache) -> None:
    """The stages of `train`, as far as they go without reading the corpus."""
    resumed = folder.read_manifest()
    step = max(complete_steps(folder.checkpoints), default=0) if resumed else 0
    if resumed:
        config = with_stored_separators(resumed, config)

    has_its_hooks = launch_inputs.load_hooks(config)
    listed_config = config if has_its_hooks else launch_inputs.without_hooks(config)
    sources = launch_inputs.find_sources(listed_config, folder, cache, resumed)
    fingerprints = prepared.known_fingerprints(sources) if has_its_hooks else {}

    parent = open_branch_point(config) if config.train.branch_from and not resumed else None
    if parent:
        init_from, download_bytes = launch_model.find_initial_model(config, parent.manifest, parent.step)
    else:
        init_from, download_bytes = launch_model.find_initial_model(config, resumed, step)
    config = resolve_config(config, init_from)
    check_model(config)

    tokenizer: Tokenizer | None
    if resumed:
        tokenizer = Tokenizer.open(folder.tokenizer)
        _require_same_run(config, folder, resumed, tokenizer, sources, fingerprints)
        _require_resumable(config, folder, resumed, step)
        spec = resumed.spec
    elif parent:
        tokenizer = Tokenizer.open(parent.run.tokenizer)
        require_parents_model(parent.manifest, config, tokenizer_changes(parent.manifest, tokenizer, config, sources))
        spec = parent.spec
    else:
        tokenizer = launch_inputs.find_tokenizer(config, sources, fingerprints)
        spec = launch_model.new_spec(config, init_from, tokenizer)
    spec = with_block(spec, config)
    if config.model.init_from and not resumed:  # `check_offline` has checked the block of any other model.
        check_block(spec, config)
    _check_phases(config, spec, tokenizer, folder, cache, has_its_hooks=has_its_hooks)
    network = Network(spec)
    require_state_fits_slice(config, network, tpu_slice)
    launch_model.require_possible_metric(config.train.best_metric, spec)
    launch_inputs.check_evaluations(config, spec, tokenizer, cache)

    needs = boot_disk.DiskNeeds(download=download_bytes, export=export_bytes(spec))
    if config.objective.is_fine_tuning:  # Labelled data has no token store: the workers read its files.
        launch_inputs.require_splits_readable(config, sources.corpora)
    else:
        versions = versions_for(parent.manifest if parent else resumed)
        sizes = prepared.store_sizes(config.data, sources, fingerprints, tokenizer, versions) if tokenizer else {}
        unprepared = [split for split in sources.corpora if split not in sizes]
        unprepared_bytes = sum(sum(corpus.sizes) for split in unprepared for corpus in sources.corpora[split])
        if has_its_hooks and unprepared:  # Once a gated data set is prepared, the workers need not read it.
            launch_inputs.require_splits_readable(config, unprepared)
            _warn_of_unprepared(unprepared, unprepared_bytes, cache, resumed)
        needs = replace(
            needs,
            stores=sum(sizes.values()) + unprepared_bytes,
            copies_stores=launch_inputs.is_from_first_release(resumed),
            is_estimate=bool(unprepared),
        )
    boot_disk.require_room(config, needs)


def _check_phases(
    config: Config,
    spec: ModelSpec,
    tokenizer: Tokenizer | None,
    folder: RunFolder,
    cache: Cache,
    *,
    has_its_hooks: bool,
) -> None:
    """The data of later phases is listed. Whether it is prepared is not looked up."""
    for name, phase in phases_of(config):
        with in_phase(name):
            with_context(spec, phase)
            if tokenizer:
                require_usable_tokenizer(phase, tokenizer)
            if phase.data != config.data:
                listed = phase if has_its_hooks else launch_inputs.without_hooks(phase)
                launch_inputs.find_sources(listed, folder, cache, resumed=None)


def _require_writable(folder: storage.Location) -> None:
    """This also tests the login: without application-default credentials, gcsfs asks anonymously and is refused."""
    probe = folder / f".probe-{uuid.uuid4().hex}"
    with storage_errors.explained(folder):
        storage.write_text(probe, "probe")
        storage.remove(probe)


def _require_same_run(
    config: Config,
    folder: RunFolder,
    resumed: Manifest,
    tokenizer: Tokenizer,
    sources: DataSources,
    fingerprints: dict[str, str],
) -> None:
    """Contents whose fingerprint is unknown here, or may be another on a worker, are taken to be unchanged."""
    hooks = [name for name in ("collate", "extra_loss") if getattr(config.objective, name)]
    names = [*sources.corpora, *hooks]
    contents = {name: resumed.fingerprints.get(name, "new") for name in names}
    if not launch_inputs.is_from_first_release(resumed) and not launch_inputs.workers_have_other_packages(config):
        contents |= fingerprints | extra_loss_fingerprint(config)
        if config.objective.collate:
            contents["collate"] = Hook("objective.collate", config.objective.collate).fingerprint

    changes = run_changes(resumed, config, contents)
    if not changes and (config.tokenizer.source or config.model.init_from):
        if config.tokenizer.source != resumed.config.tokenizer.source:
            hub_access.require_tokenizer_readable(config.tokenizer.source)
        changes = tokenizer_changes(resumed, tokenizer, config, sources)
    if changes:
        raise another_run(folder, changes)


def _require_resumable(config: Config, folder: RunFolder, resumed: Manifest, step: int) -> None:
    """It takes the token store to turn train.epochs into steps, so that is left to the workers."""
    begun = resumed.begun_by(step)
    wanted = []
    last_step = 0
    for number, (name, phase) in enumerate(phases_of(config)):
        steps = steps_without_data(phase)
        if not steps:
            return
        earlier = begun[number] if step and number < len(begun) else None
        last_step += steps
        scheduled = resolve_lr_schedule(phase, steps, earlier.config.optimizer if earlier else None)
        # `_require_same_run` compares the first phase's contents, and the workers compare those of the others.
        wanted.append(WantedPhase(name, scheduled, (earlier or resumed).fingerprints, last_step))
    check_phases_resume(folder, resumed, wanted, step, has_steps_left=step < last_step)
    if step == last_step:
        console.warn(
            f"The run is at its last step, {step:,}, so the slice has nothing to train. Raise {last_steps_key(config)}."
        )


def _warn_of_unprepared(splits: list[str], size: int, cache: Cache, resumed: Manifest | None) -> None:
    keys = " and ".join(f"data.{split}" for split in splits)
    warning = (
        f"The corpus is not prepared: {cache.home} has no token store of {keys}. The slice is billed while it "
        f"tokenizes {size / 1e6:,.1f} MB of files. To do that on a CPU machine first, run `mlm-tpu prepare` with this "
        "config."
    )
    if resumed:
        warning += " If the files no longer hold the records that the run began with, the slice will refuse them."
    console.warn(warning)
