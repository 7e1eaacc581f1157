//! Keeps the telemetry of ONNX Runtime's official builds from starting.
//!
//! Only a variable in the environment does that. The call in the runtime's API comes too late: by
//! then the uploader runs, and has stored an identifier of the machine.

const VARIABLE: &str = "ORT_DISABLE_TELEMETRY";

/// To be called before the library is loaded.
pub(crate) fn disable() {
    if std::env::var_os(VARIABLE).is_none_or(|value| value != "1") {
        add_to_environment();
    }
}

/// `setenv` may free the list of variables while another thread of the host is reading it. So that
/// list is left as it is, and a longer copy takes its place, as POSIX allows.
#[cfg(unix)]
#[allow(unsafe_code)]
fn add_to_environment() {
    use std::ffi::{CString, c_char};
    use std::os::unix::ffi::OsStrExt;
    use std::sync::atomic::{AtomicPtr, Ordering};

    let others = std::env::vars_os().filter(|(name, _)| name != VARIABLE);
    let mut list: Vec<*mut c_char> = Vec::new();
    for (name, value) in others.chain([(VARIABLE.into(), "1".into())]) {
        let entry = CString::new([name.as_bytes(), b"=", value.as_bytes()].concat());
        list.extend(entry.map(CString::into_raw));
    }
    list.push(std::ptr::null_mut());

    // SAFETY: `environ` is an aligned pointer that lives as long as the process. A reader finds the
    // old list or the new one. Both are complete, and neither is freed here.
    unsafe { AtomicPtr::from_ptr(environ()) }.store(list.leak().as_mut_ptr(), Ordering::Release);
}

/// The address of C's `environ`.
#[cfg(unix)]
#[allow(unsafe_code)]
fn environ() -> *mut *mut *mut std::ffi::c_char {
    #[cfg(target_vendor = "apple")]
    {
        unsafe extern "C" {
            safe fn _NSGetEnviron() -> *mut *mut *mut std::ffi::c_char;
        }
        _NSGetEnviron()
    }
    #[cfg(not(target_vendor = "apple"))]
    {
        unsafe extern "C" {
            static mut environ: *mut *mut std::ffi::c_char;
        }
        &raw mut environ
    }
}

#[cfg(windows)]
#[allow(unsafe_code)]
fn add_to_environment() {
    // SAFETY: Windows locks the environment itself, so there this is sound with any threads.
    unsafe { std::env::set_var(VARIABLE, "1") };
}
