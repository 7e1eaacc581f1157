//! Runs a job on threads of its own, while the caller's thread waits without the GIL, passes on
//! progress and looks out for Ctrl-C.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use graphlathe::rewrite::manager::Hook;
use graphlathe::runtime::{OnnxRuntime, RuntimeOptions};
use graphlathe::{Error, Model};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

use crate::errors;

const LOOK_FOR_SIGNALS: Duration = Duration::from_millis(20);
/// The least time between two reports on how far a step is.
const BETWEEN_SHARES: Duration = Duration::from_millis(300);
/// As much as a main thread has, for models with nested subgraphs.
const STACK: usize = 8 << 20;

enum Event {
    Step(String),
    Notice(String),
    Done,
}

/// What a job is given.
pub struct Work<'a> {
    pub runtime: &'a OnnxRuntime,
    pub hook: Steps<'a>,
    pub shares: Shares,
}

/// Passes on how far a long step is, as a step of its own such as `fit 40%`.
pub struct Shares {
    events: Sender<Event>,
    last_sent: Mutex<Option<Instant>>,
}

impl Shares {
    pub fn report(&self, step: &str, share: f64) {
        let Ok(mut last_sent) = self.last_sent.lock() else { return };
        if last_sent.is_some_and(|time| time.elapsed() < BETWEEN_SHARES) {
            return;
        }
        *last_sent = Some(Instant::now());
        let _ = self.events.send(Event::Step(format!("{step} {:.0}%", 100.0 * share)));
    }
}

pub struct Steps<'a> {
    events: Sender<Event>,
    cancelled: &'a AtomicBool,
}

impl Hook for Steps<'_> {
    fn before_pass(&mut self, pass: &str, _: &Model) -> ControlFlow<()> {
        let _ = self.events.send(Event::Step(pass.into()));
        if self.cancelled.load(Ordering::Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}

/// `on_step` is called with the name of each step. If it or a signal handler raises, the job is
/// stopped, and the exception goes on once it has.
pub fn work<T: Send>(
    py: Python<'_>,
    options: Option<RuntimeOptions>,
    on_step: Option<Py<PyAny>>,
    job: impl FnOnce(Work<'_>) -> Result<T, Error> + Send,
) -> PyResult<T> {
    let ((events, inbox), cancelled) = (mpsc::channel(), AtomicBool::new(false));
    let notices = events.clone();
    let notify = move |message: &str| drop(notices.send(Event::Notice(message.into())));
    let runtime = OnnxRuntime::new(RuntimeOptions {
        on_fetch: Some(std::sync::Arc::new(notify.clone())),
        on_fallback: Some(std::sync::Arc::new(notify)),
        ..options.unwrap_or_default()
    });
    // Not rayon's global pool, whose threads a forked process would wait for in vain.
    let pool = rayon::ThreadPoolBuilder::new()
        .stack_size(STACK)
        .build()
        .map_err(|error| PyOSError::new_err(error.to_string()))?;
    let (inbox, mut result) = (Mutex::new(inbox), None);
    let handle = |event| match event {
        Ok(Event::Step(step)) => {
            on_step.iter().try_for_each(|callback| callback.call1(py, (&step,)).map(drop))
        }
        Ok(Event::Notice(message)) => py
            .import("logging")?
            .call_method1("getLogger", ("graphlathe",))?
            .call_method1("warning", ("%s", message))
            .map(drop),
        _ => Ok(()),
    };
    let interruption = pool.in_place_scope(|scope| {
        scope.spawn(|_| {
            let hook = Steps { events: events.clone(), cancelled: &cancelled };
            let shares = Shares { events: events.clone(), last_sent: Mutex::new(None) };
            let work = Work { runtime: &runtime, hook, shares };
            result = Some(catch_unwind(AssertUnwindSafe(|| job(work))));
            let _ = events.send(Event::Done);
        });
        let mut interruption = None;
        loop {
            let next = || {
                inbox.lock().map_or(Err(RecvTimeoutError::Disconnected), |inbox| {
                    inbox.recv_timeout(LOOK_FOR_SIGNALS)
                })
            };
            match py.detach(next) {
                Ok(Event::Done) | Err(RecvTimeoutError::Disconnected) => return interruption,
                _ if interruption.is_some() => {}
                event => interruption = py.check_signals().and_then(|()| handle(event)).err(),
            }
            if interruption.is_some() {
                cancelled.store(true, Ordering::Relaxed);
                runtime.interrupt();
            }
        }
    });
    match (interruption, result) {
        (Some(interruption), _) => Err(interruption),
        (_, Some(Ok(result))) => result.map_err(errors::raised),
        _ => Err(errors::of_class(
            "InternalError",
            "graphlathe has a fault; standard error says where",
        )),
    }
}
