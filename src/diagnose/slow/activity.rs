//! What a trainer is doing, judged by well-known names on its stack.

use super::samples::Activity;
use crate::inspect::Frame;

/// The starts of native functions' names.
const ENGINE_FUNCTIONS: &str = "c10d:: gloo:: MPI_ PMPI_ nccl cudaStreamSynchronize \
    cudaDeviceSynchronize cudaEventSynchronize cuStreamSynchronize cuCtxSynchronize cuEventSynchronize";
/// Parts of the paths of Python's files, and of native modules.
const ENGINE_FILES: &str = "/torch/distributed/distributed_c10d.py \
    /torch/distributed/_functional_collectives /libmpi /libnccl /libgloo";
const DATA_FILES: &str = "/torch/utils/data/ /torchdata/ /unhang/torch/_loader/ /unhang/_flow/";

impl Activity {
    /// `is_in_call` is a recorder's word that it is blocked, which holds for an engine that spins too.
    pub fn of(frames: &[Frame], is_in_call: bool, waits_for_stage: bool) -> Self {
        let is_in = |frame: &Frame, files: &str| {
            let path = frame.module.as_ref().or(frame.file.as_ref());
            path.is_some_and(|path| files.split(' ').any(|it| path.contains(it)))
        };
        let is_engine = |frame: &Frame| {
            let mut functions = ENGINE_FUNCTIONS.split(' ');
            is_in(frame, ENGINE_FILES)
                || frame.module.is_some() && functions.any(|it| frame.function.starts_with(it))
                || frame.function == "synchronize" && is_in(frame, "/torch/")
        };
        let is_data = |frame: &Frame| {
            is_in(frame, DATA_FILES)
                || frame.function == "get" && is_in(frame, "/queue.py /multiprocessing/queues.py")
        };
        if is_in_call || frames.iter().any(is_engine) {
            Self::Engine
        } else if waits_for_stage || frames.iter().any(is_data) {
            Self::Data
        } else {
            Self::Work
        }
    }
}
