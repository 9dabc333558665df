"""Every foreign function that unhang wraps or replaces. Nothing is changed that is not here."""

from __future__ import annotations

from typing import NamedTuple

# The oldest and the newest release of each package that the tests run on. The rest is Python's.
TESTED = {
    "torch": "2.6, 2.13 and 2.16",
    "torchdata": "0.11",
    "safetensors": "0.8",
    "lightning": "2.6",
    "lightning_fabric": "2.6",
    "pytorch_lightning": "2.6",
    "transformers": "5.27",
    "accelerate": "1.16",
    "deepspeed": "0.20",
    "ray": "2.61",
    "jax": "0.10",
    "mpi4py": "4.1",
    "python": "3.10, 3.11 and 3.14",
}


class Patch(NamedTuple):
    target: str
    """Where it is defined, as "module:name" or "module:Class.name"."""
    reason: str
    lost: str
    """What the user goes without if it cannot be made, as a clause."""
    parameters: str = ""
    """Those that the wrapper relies on: the first ones in order, then "*" and any others."""
    since: tuple[int, ...] = ()
    """The first release that is known to have it."""
    until: tuple[int, ...] = ()
    """The first release that is known not to have it, or not to need it."""

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def package(self) -> str:
        root = self.module.partition(".")[0]
        return root if root in TESTED else "python"


def rows() -> list[Patch]:
    return [value for value in globals().values() if isinstance(value, Patch)]


_C10D = "torch.distributed.distributed_c10d"
_DCP = "torch.distributed.checkpoint"

# ---- Any guard. These are hooks that Python offers, so `_guard` sets them itself ----

EXCEPTHOOK = Patch(
    "sys:excepthook",
    "fails an open guard when an error leaves the script, and prints the traceback once",
    "an error outside `with` reaches the other ranks only at exit",
)
THREAD_EXCEPTHOOK = Patch(
    "threading:excepthook",
    "notes a thread that dies of an exception, for a later report",
    "a report does not show that the thread which a rank waits for has died",
)

# ---- Checkpoints, under `unhang run` ----

_PROTECTS = "makes the save a protected section"
_CUT_SHORT = "a failure on another rank can cut this save short"

TORCH_SAVE = Patch("torch.serialization:save", _PROTECTS, _CUT_SHORT, "obj f")
SAFETENSORS_TORCH = Patch("safetensors.torch:save_file", _PROTECTS, _CUT_SHORT)
SAFETENSORS_NUMPY = Patch("safetensors.numpy:save_file", _PROTECTS, _CUT_SHORT)
LIGHTNING_SAVE = Patch("lightning.fabric.utilities.cloud_io:_atomic_save", _PROTECTS, _CUT_SHORT)
FABRIC_SAVE = Patch("lightning_fabric.utilities.cloud_io:_atomic_save", _PROTECTS, _CUT_SHORT)
DCP_SAVE = Patch(
    f"{_DCP}.state_dict_saver:_save_state_dict", _PROTECTS, _CUT_SHORT, "* process_group no_dist"
)
DCP_BARRIER = Patch(
    f"{_DCP}.utils:_DistWrapper.barrier",
    "ends the section of a save without collectives before its last barrier",
    "a failed job waits for such a save until UNHANG_PROTECT runs out",
    since=(2, 9),
)

# ---- Checkpoints of several files, under `unhang run` and from `import unhang.transformers` ----

_WHOLE = (
    "makes all the files of the checkpoint one protected section",
    "a failure on another rank can leave a checkpoint that lacks some files",
)
_GIVES_WAY = (
    "keeps a checkpoint from holding a failed job while it waits for the other ranks",
    "a failed job can wait for such a checkpoint until UNHANG_PROTECT runs out",
)
_SKIPS_TORN = (
    "passes over a checkpoint that the Trainer never finished",
    "a resume can pick a checkpoint that lacks some files",
    "folder",
)
_TRAINER = "transformers.trainer:Trainer"
_ACCELERATOR = "accelerate.accelerator:Accelerator"

TRAINER_CHECKPOINT = Patch(f"{_TRAINER}._save_checkpoint", *_WHOLE, "self")
TRAINER_MODEL = Patch(f"{_TRAINER}.save_model", *_WHOLE, "self")
TRAINER_STATE = Patch(
    "transformers.trainer_callback:TrainerState.save_to_json", _PROTECTS, _CUT_SHORT
)
TRAINER_FLOS = Patch(f"{_TRAINER}.store_flos", *_GIVES_WAY)
PRETRAINED = Patch("transformers.modeling_utils:PreTrainedModel.save_pretrained", *_WHOLE, "self")
LAST_CHECKPOINT = Patch("transformers.trainer_utils:get_last_checkpoint", *_SKIPS_TORN)
TRAINER_LAST_CHECKPOINT = Patch("transformers.trainer:get_last_checkpoint", *_SKIPS_TORN)
ACCELERATOR_STATE = Patch(f"{_ACCELERATOR}.save_state", *_WHOLE, "self")
ACCELERATOR_MODEL = Patch(f"{_ACCELERATOR}.save_model", *_WHOLE, "self")
BARRIER = Patch(f"{_C10D}:barrier", *_GIVES_WAY)
# These gather from the other ranks, or wait for them, between their files.
COLLECTIVE_LIGHTNING = Patch("lightning.pytorch.trainer.trainer:Trainer.save_checkpoint", *_WHOLE)
COLLECTIVE_PL = Patch("pytorch_lightning.trainer.trainer:Trainer.save_checkpoint", *_WHOLE)
COLLECTIVE_FABRIC = Patch("lightning.fabric.fabric:Fabric.save", *_WHOLE)
COLLECTIVE_LF = Patch("lightning_fabric.fabric:Fabric.save", *_WHOLE)
COLLECTIVE_DEEPSPEED = Patch("deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint", *_WHOLE)
COLLECTIVE_SAVES = (
    COLLECTIVE_LIGHTNING,
    COLLECTIVE_PL,
    COLLECTIVE_FABRIC,
    COLLECTIVE_LF,
    COLLECTIVE_DEEPSPEED,
)

# ---- From `import unhang.transformers` ----

_GUARDS_CALL = (
    "runs the call under the guard if the Trainer has a GuardCallback",
    "the callback guards nothing in that call",
)
TRAINER_TRAIN = Patch(f"{_TRAINER}.train", *_GUARDS_CALL, "self * trial")
TRAINER_EVALUATE = Patch(f"{_TRAINER}.evaluate", *_GUARDS_CALL, "self")
TRAINER_PREDICT = Patch(f"{_TRAINER}.predict", *_GUARDS_CALL, "self")

# ---- Other engines, under `unhang run` ----

JAX_INITIALIZE = Patch(
    "jax._src.distributed:State.initialize",
    "connects the ranks through the coordinator's key-value store",
    "no rank hears of another's failure",
    "self",
)
JAX_SHUTDOWN = Patch(
    "jax._src.distributed:State.shutdown",
    "keeps a rank that has an error from waiting for the others in the shutdown's barrier",
    "a shutdown in `finally` or at exit can hang and hide the error",
    "self",
)
MPI_FINALIZE = Patch(
    "mpi4py.MPI:Finalize",
    "puts the call off until the exit if an exception is in flight",
    "a Finalize in `finally` can hang and hide the error",
)

# ---- Launchers that call a function in a worker, under UNHANG_AUTO and `unhang.install` ----

POOL_WORKER = Patch(
    "multiprocessing.pool:worker",
    "ends the guard of a task that has started an engine, as that task ended",
    "a rank that is a pool's task has no guard",
    "inqueue",
)
RAY_TRAIN = Patch(
    "ray.train.v2._internal.execution.worker_group.thread_runner:ThreadRunner.run",
    "runs Ray Train's training function under the guard",
    "Ray Train's workers have no guard",
    "self target",
)

# ---- async_save, under `unhang run` and torch's guard ----

_FOLLOWS = "follows each async_save, to wait for it and to print an error that nobody reads"
_UNSEEN = "a destroy or a failure can cut an async_save short, and its error can go unseen"

ASYNC_SAVE = Patch(f"{_DCP}.state_dict_saver:ThreadPoolExecutor", _FOLLOWS, _UNSEEN, until=(2, 7))
ASYNC_THREAD = Patch(
    f"{_DCP}._async_thread_executor:ThreadPoolExecutor", _FOLLOWS, _UNSEEN, since=(2, 7)
)
ASYNC_PROCESS = Patch(
    f"{_DCP}._async_process_executor:ThreadPoolExecutor", _FOLLOWS, _UNSEEN, since=(2, 7)
)
DCP_WRITE = Patch(
    f"{_DCP}.utils:_DistWrapper.all_reduce",
    "tells when an async_save is past its planning",
    "an error on one rank cuts an async_save short",
)

# ---- Process groups and child processes, under `unhang run` ----

INIT_GROUP = Patch(
    f"{_C10D}:init_process_group",
    "connects the ranks through the new group's store",
    "no rank hears of another's failure",
)
DESTROY_GROUP = Patch(
    f"{_C10D}:destroy_process_group",
    "waits for any async_save, and keeps a `finally` from blocking with an error in flight",
    "a destroy in `finally` can hang and hide the error",
    "group",
)
DEFAULT_GROUP = Patch(
    f"{_C10D}:_World.default_pg",
    "hides the default group while its destroy goes on in the background",
    "a script that recovers from an error may still see the old group",
)
_RANKS_UNGUARDED = "ranks that the script starts this way have no guard"
PROCESS_BOOTSTRAP = Patch(
    "multiprocessing.process:BaseProcess._bootstrap",
    "ends a child's guard as its function ended",
    _RANKS_UNGUARDED,
    "self",
)
SPAWN_DATA = Patch(
    "multiprocessing.spawn:get_preparation_data",
    "makes these changes in a spawned child too",
    _RANKS_UNGUARDED,
)
POPEN = Patch(
    "subprocess:Popen.__init__",
    "runs a rank that the script starts under `unhang run` too",
    _RANKS_UNGUARDED,
    "self args * env executable shell cwd",
)
_SAYS_GOODBYE = "first tells the other ranks that this one has finished"
_LOOKS_LOST = "a rank that leaves this way is taken for lost"
OS_EXIT = Patch("os:_exit", _SAYS_GOODBYE, _LOOKS_LOST)
OS_EXECV = Patch("os:execv", _SAYS_GOODBYE, _LOOKS_LOST)
OS_EXECVE = Patch("os:execve", _SAYS_GOODBYE, _LOOKS_LOST)

SIGNAL = Patch(
    "signal:signal",
    "tells the guard at once that the program handles a signal",
    "a rank may get no time to save after a signal that comes just after its handler was set",
)

# ---- What no flight recorder says, under `unhang run` and from `import unhang.torch` ----

_COUNTS = "counts Gloo's sends and receives for each peer"
_NO_PROOF = "a ring of receives is not proven, and before torch 2.8 uneven input is not named"

GROUP_SEND = Patch(f"{_C10D}:ProcessGroup.send", _COUNTS, _NO_PROOF)
GROUP_RECV = Patch(f"{_C10D}:ProcessGroup.recv", _COUNTS, _NO_PROOF)
GROUP_RECV_ANY = Patch(f"{_C10D}:ProcessGroup.recv_anysource", _COUNTS, _NO_PROOF)
GROUP_MONITORED_BARRIER = Patch(
    f"{_C10D}:ProcessGroup.monitored_barrier",
    "leaves its sends and receives out of the count of collectives",
    "uneven input is not named",
    until=(2, 8),
)
WORK_WAIT = Patch(
    f"{_C10D}:Work.wait",
    "shows which call a thread waits for, whether with a limit, and which threads use the engine",
    "no mismatch or deadlock is proven",
)

# ---- Whenever one of torch's functions is wrapped ----

DYNAMO_SKIP = Patch(
    "torch._dynamo.trace_rules:add",
    "adds unhang's wrappers to the code that torch.compile does not trace",
    "compiled code that calls a wrapped function gets a warning",
    "import_name",
)

# ---- unhang.Pool ----

THREADING_EXIT = Patch(
    "threading:_threading_atexits",
    "finishes submitted jobs when the main thread ends, as the standard executor does",
    "a `multiprocessing` child can end before its jobs have",
)

# ---- unhang.torch.DataLoader ----

_PER_THREAD = "answers on a worker thread as it would in a worker process"
_SHARES_MEMORY = "workers put their batches in shared memory, which is slower"
_RESUMES = "resumes a loader at an epoch's end, and on another number of ranks"
_EMPTY_EPOCH = "a resume from the end of an epoch starts with an empty one"
_LOAD_STATES = "loops.fit_loop:_FitLoop._load_combined_loader_states"
_FETCH = "loops.fetchers:_PrefetchDataFetcher.__next__"
_AHEAD = ("keeps a batch that was taken ahead out of the loader's state", "a resume skips a batch")
_GATES = (
    "keeps a call from changing the padding and truncation of another thread's",
    "threads that share a fast tokenizer can get batches of the wrong length",
)
_KEEPS = ("keeps unhang's loader inside the wrapper", "a stock loader takes its place")
_STATES = ("gives the wrapper the loader's own state", "a prepared loader cannot resume")
_ADAPTER = "accelerate.data_loader:DataLoaderAdapter"

WORKER_INFO = Patch(
    "torch.utils.data._utils.worker:get_worker_info",
    _PER_THREAD,
    "each worker reads all of an iterable dataset",
)
INITIAL_SEED = Patch("torch.random:initial_seed", _PER_THREAD, "all workers see one seed")
THREAD_START = Patch(
    "threading:Thread.start",
    "gives a thread that an iterable dataset starts the answers of its worker",
    "such a thread takes itself for the trainer",
    "self",
)
COLLATE_TENSORS = Patch(
    "torch.utils.data._utils.collate:default_collate_fn_map",
    "stacks tensors on a worker thread as on the trainer's",
    _SHARES_MEMORY,
)
NEW_SHARED = Patch(
    "torch.storage:UntypedStorage._new_shared",
    "gives a worker thread private memory for its batch",
    _SHARES_MEMORY,
    "size",
)
LIGHTNING_RESUME = Patch(f"lightning.pytorch.{_LOAD_STATES}", _RESUMES, _EMPTY_EPOCH, "self")
PYTORCH_LIGHTNING_RESUME = Patch(
    f"pytorch_lightning.{_LOAD_STATES}", _RESUMES, _EMPTY_EPOCH, "self"
)
LIGHTNING_FETCH = Patch(f"lightning.pytorch.{_FETCH}", *_AHEAD, "self")
PYTORCH_LIGHTNING_FETCH = Patch(f"pytorch_lightning.{_FETCH}", *_AHEAD, "self")
TOKENIZER_CALL = Patch(
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase.__call__", *_GATES, "self text"
)
TOKENIZER_ENCODE = Patch(
    "transformers.tokenization_utils_tokenizers:TokenizersBackend._encode_plus",
    *_GATES,
    "self text",
    since=(5, 0),
)
OLD_TOKENIZER_ENCODE = Patch(
    "transformers.tokenization_utils_fast:PreTrainedTokenizerFast._batch_encode_plus",
    *_GATES,
    "self",
    until=(5, 0),
)
ACCELERATE_PREPARE = Patch("accelerate.data_loader:prepare_data_loader", *_KEEPS, "dataloader")
ACCELERATE_SKIP = Patch("accelerate.data_loader:skip_first_batches", *_KEEPS, "dataloader")
ACCELERATE_BEGIN = Patch(
    "accelerate.data_loader:DataLoaderStateMixin.begin",
    "gives the loader the wrapper's number for the epoch",
    "sample_seed() differs after Trainer resumes",
    "self",
)
ACCELERATE_NOTE_STATE = Patch(f"{_ADAPTER}._update_state_dict", *_AHEAD, "self")
ACCELERATE_DISPATCH = Patch(
    "accelerate.data_loader:DataLoaderDispatcher._fetch_batches", *_AHEAD, "self iterator"
)
ACCELERATE_STATE = Patch(f"{_ADAPTER}.state_dict", *_STATES, "self")
ACCELERATE_LOAD_STATE = Patch(f"{_ADAPTER}.load_state_dict", *_STATES, "self state_dict")
ACCELERATOR_PREPARE = Patch(
    "accelerate.accelerator:Accelerator.prepare_data_loader",
    "adds the loader's state to save_state() and load_state()",
    "those leave the loader's state out",
    "self",
)

# ---- A guard with stop signals ----

_WORKERS_DIE = "a stop signal to the whole job kills a stock loader's workers before the rank saves"
_IS_A_WORKER = "tells a loader's worker from other processes, and is not changed"

PROCESS_START = Patch(
    "multiprocessing.process:BaseProcess.start",
    "makes a loader's worker answer for its stacks, and ignore others' stop signals",
    f"`unhang status` shows no workers, and {_WORKERS_DIE}",
    "self",
)
WORKER_LOOP = Patch("torch.utils.data._utils.worker:_worker_loop", _IS_A_WORKER, _WORKERS_DIE)
STATEFUL_WORKER_LOOP = Patch(
    "torchdata.stateful_dataloader.worker:_worker_loop", _IS_A_WORKER, _WORKERS_DIE
)
WORKER_LOOPS = (WORKER_LOOP, STATEFUL_WORKER_LOOP)
WORKER_HANDLERS = Patch(
    "torch.utils.data._utils.signal_handling:_set_worker_signal_handlers",
    "has a worker go on ignoring them, and tell of a crash, once PyTorch has set its handlers",
    f"{_WORKERS_DIE}, and a worker's crash has no line",
)
TRACKER_SEND = Patch(
    "multiprocessing.resource_tracker:ResourceTracker._send",
    "starts the resource tracker with the stop signals blocked",
    "a stop signal other than SIGINT and SIGTERM kills the tracker of spawned workers",
)
FORK_SERVER_PRELOAD = Patch(
    "multiprocessing.forkserver:_forkserver._preload_modules",
    "has the workers' fork server ignore them too",
    _WORKERS_DIE,
)

# ---- A stock loader's iterator, once it has started a worker ----

_ITERATOR = "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter"
_STATEFUL_ITERATOR = (
    "torchdata.stateful_dataloader.stateful_dataloader:_StatefulMultiProcessingDataLoaderIter"
)
_AWAITS = (
    "notes which worker the next batch is due from",
    "`unhang status` names no awaited worker",
)
_RETIRES = ("notes that a worker is meant to end", "`unhang status` shows such workers as ended")

GET_DATA = Patch(f"{_ITERATOR}._get_data", *_AWAITS, "self")
STATEFUL_GET_DATA = Patch(f"{_STATEFUL_ITERATOR}._get_data", *_AWAITS, "self")
RETIRE_WORKER = Patch(f"{_ITERATOR}._mark_worker_as_unavailable", *_RETIRES, "self worker_id")
STATEFUL_RETIRE_WORKER = Patch(
    f"{_STATEFUL_ITERATOR}._mark_worker_as_unavailable", *_RETIRES, "self worker_id"
)

# ---- GuardCallback, on one trainer's objects ----

_STRATEGY = "lightning.pytorch.strategies.strategy:Strategy"
_ON_ONE_RANK = "needs no other rank while an emergency checkpoint is written"
_EMERGENCY_HANGS = "an emergency checkpoint can hold a failed job until the section's limit"

STRATEGY_SAVE = Patch(f"{_STRATEGY}.save_checkpoint", _PROTECTS, _CUT_SHORT)
CHECKPOINT_IO_SAVE = Patch(
    "lightning.fabric.plugins.io.checkpoint_io:CheckpointIO.save_checkpoint", _PROTECTS, _CUT_SHORT
)
STRATEGY_BARRIER = Patch(f"{_STRATEGY}.barrier", _ON_ONE_RANK, _EMERGENCY_HANGS)
STRATEGY_BROADCAST = Patch(f"{_STRATEGY}.broadcast", _ON_ONE_RANK, _EMERGENCY_HANGS, "* obj")
STRATEGY_DECISION = Patch(
    f"{_STRATEGY}.reduce_boolean_decision", _ON_ONE_RANK, _EMERGENCY_HANGS, "* decision"
)
ON_EXCEPTION = Patch(
    "lightning.pytorch.callbacks.callback:Callback.on_exception",
    "runs another callback's emergency checkpoint protected, once the other ranks know",
    "the deadline can cut an emergency checkpoint short",
)
REGISTER_HANDLERS = Patch(
    "lightning.pytorch.trainer.connectors.signal_connector:_SignalConnector"
    ".register_signal_handlers",
    "notes the handlers from before Lightning's, which a stop signal gets back",
    "Lightning's own handler also acts on a stop signal, and on one rank alone",
)
