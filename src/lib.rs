//! The Tidegate limiter.
