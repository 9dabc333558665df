mod loader {
    #[inline(never)]
    pub fn next<T>(batches: &std::sync::mpsc::Receiver<T>) -> bool {
        std::hint::black_box(batches.recv().is_ok()) // next
    }
}

fn main() {
    let (_kept, batches) = std::sync::mpsc::channel::<u8>();
    std::hint::black_box(loader::next(&batches)); // main
}
