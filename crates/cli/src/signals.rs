//! Ends the command in good order on a signal: no temporary file stays, and no output is half replaced.

use std::sync::Once;

use graphlathe::cleanup;

/// Takes over the signals that end a process, for the rest of this one.
pub fn handle() {
    static HANDLED: Once = Once::new();
    HANDLED.call_once(|| {
        cleanup::enable();
        // Should this fail, a signal ends the process at once, which loses nothing either.
        let _ = install();
    });
}

#[cfg(unix)]
#[allow(unsafe_code)]
fn install() -> std::io::Result<()> {
    use signal_hook::consts::{SIGBUS, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU};
    use signal_hook::iterator::Signals;
    use signal_hook::low_level;

    let mut signals = Signals::new::<_, libc::c_int>([])?;
    let handle = signals.handle();
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        let Some(signal) = signals.forever().next() else { return };
        // A thread that reads a mapping past the end of its file faults until the process ends.
        let cause = if signal == SIGBUS { cleanup::changed_input() } else { None };
        cleanup::abandon_outputs();
        if let Some(cause) = cause {
            low_level::exit(crate::Failure::from(cause).report().into());
        }
        // The shell is to see which signal it was.
        let _ = low_level::emulate_default_handler(signal);
        low_level::exit(128 + signal);
    })?;

    // SAFETY: this only removes Rust's handler, which would be called first and put an end to ours.
    unsafe { libc::signal(SIGBUS, libc::SIG_DFL) };
    for signal in [SIGBUS, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU] {
        if !is_ignored(signal) {
            handle.add_signal(signal)?;
        }
    }
    Ok(())
}

/// As under `nohup`, or in a script's background job.
#[cfg(unix)]
#[allow(unsafe_code)]
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call changes nothing.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current);
        current.sa_sigaction == libc::SIG_IGN
    }
}

#[cfg(windows)]
fn install() -> Result<(), ctrlc::Error> {
    /// What Windows itself ends a process with on Ctrl-C.
    const STATUS_CONTROL_C_EXIT: i32 = 0xC000_013A_u32.cast_signed();
    ctrlc::set_handler(|| {
        cleanup::abandon_outputs();
        std::process::exit(STATUS_CONTROL_C_EXIT);
    })
}
