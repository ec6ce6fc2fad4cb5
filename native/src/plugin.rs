//! One filter config: it takes up a role, and gives each worker a root.

use crate::abi::{Port, Request};
use crate::host::Process;
use crate::root::Root;
use crate::stream::Stream;
use crate::{clock, envoy, guard, main_thread};
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use tidegate::config::{Config, ConfigError, Role};
use tidegate::host::Host;
use tidegate::runtime::refused_config::{self, RefusedConfig};
use tidegate::units::Seconds;

pub struct Plugin {
    port: Port,
    job: Job,
    /// Present while `job` is not the one that Envoy asked for.
    refusal: Option<Arc<Root>>,
}

enum Job {
    /// The controllers always run, so their role leaves nothing to do.
    Nothing,
    Status,
    Filter {
        accepted: Accepted,
        /// Keeps the config in force, and serves operators, while no worker has had a request.
        standing: Arc<Root>,
        workers: Vec<OnceLock<Option<Arc<Root>>>>,
    },
}

pub struct Accepted {
    pub config: Arc<Config>,
    pub text: Arc<Vec<u8>>,
    pub plugin_name: String,
    pub limiter: String,
    pub loaded: Seconds,
}

fn take_job(text: &Arc<Vec<u8>>, plugin_name: &str) -> Result<Job, ConfigError> {
    let config = Config::parse(text)?;
    Ok(match config.role {
        Role::Controller => Job::Nothing,
        Role::Status => Job::Status,
        Role::Filter => {
            tidegate::runtime::native::check_readable(&config)?;
            let host: Rc<dyn Host> = Process::new(clock::MAIN_THREAD);
            let accepted = Accepted {
                limiter: tidegate::runtime::naming::limiter(&host, &config, plugin_name),
                config: config.into(),
                text: text.clone(),
                plugin_name: plugin_name.into(),
                loaded: clock::now(),
            };
            let workers = (0..envoy::worker_count()).map(|_| OnceLock::new()).collect();
            Job::Filter { standing: Root::of_filter(&accepted)?, accepted, workers }
        }
    })
}

impl Plugin {
    /// `None` has Envoy refuse the config.
    pub fn new(port: Port, filter_name: &[u8], text: &[u8]) -> Option<Self> {
        let name = String::from_utf8_lossy(filter_name).into_owned();
        // The environment cannot change while the library is loaded.
        let plugin = refused_config::Plugin { name, environment: Vec::new() };
        let (mut job, mut refusal) = (Job::Nothing, None);
        match take_job(&Arc::new(text.into()), &plugin.name) {
            Ok(taken) => job = taken,
            Err(error) => {
                let error = tidegate::printable(&error.to_string());
                log::error!("tidegate: config refused: {error}");
                refusal = Some(Root::of_refusal(|host| {
                    let host: Rc<dyn Host> = host;
                    let refused = RefusedConfig::tolerate(&host, text, &plugin, clock::now())?;
                    let last = refused.last_accepted();
                    job = last
                        .and_then(|(name, text)| take_job(&text, name).ok())
                        .unwrap_or(Job::Nothing);
                    Some(refused)
                })?);
            }
        }
        main_thread::attach(port);
        Some(Self { port, job, refusal })
    }

    pub fn stream(&self, request: Request) -> Stream {
        match &self.job {
            Job::Nothing => Stream::PassThrough,
            Job::Status => Stream::StatusView,
            Job::Filter { accepted, workers, .. } => {
                let make = || guard::run(&accepted.limiter, || Root::of_worker(accepted))?;
                let root =
                    workers.get(request.worker()).and_then(|it| it.get_or_init(make).clone());
                root.map_or(Stream::PassThrough, |root| Stream::Limited(root.next_stream(), root))
            }
        }
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        self.refusal.iter().for_each(|root| root.close());
        if let Job::Filter { standing, workers, .. } = &self.job {
            let workers = workers.iter().filter_map(|root| root.get()?.as_ref());
            workers.chain([standing]).for_each(|root| root.close());
        }
        main_thread::detach(self.port);
    }
}
