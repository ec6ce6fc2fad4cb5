//! Puts the wall clock ahead by one day for each byte in the file `$CLOCK_JUMP_FILE`.
//!
//! Envoy hangs at start-up under libfaketime. This needs no initialisation and never allocates.
#![cfg(target_os = "linux")]

/// # Safety
///
/// As for the C library's function: `time` must be writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> i32 {
    // SAFETY: the caller vouches for `time`, `path` is checked, and zeroes are a valid `stat`.
    unsafe {
        let result = libc::syscall(libc::SYS_clock_gettime, clock, time);
        if result == 0 && clock == libc::CLOCK_REALTIME {
            let (path, mut file) = (libc::getenv(c"CLOCK_JUMP_FILE".as_ptr()), std::mem::zeroed());
            if !path.is_null() && libc::stat(path, &mut file) == 0 {
                (*time).tv_sec += file.st_size * 86_400;
            }
        }
        result as i32
    }
}
