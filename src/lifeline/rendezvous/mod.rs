//! Where ranks leave their cards for each other. It may import `wire`.

mod directory;

pub use directory::Directory;
