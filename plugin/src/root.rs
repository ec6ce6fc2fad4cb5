//! The root context: it reads the config, takes up a role, and keeps the timer.

use crate::abi::{self, Buffer, HeaderMap};
use crate::stream::{self, Limited, PassThrough, StatusView};
use crate::{envoy, header_map};
use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::ContextType;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use tidegate::config::{Config, ConfigError, Role};
use tidegate::request::Headers;
use tidegate::runtime::filter::Filter;
use tidegate::runtime::refused_config::{Plugin, RefusedConfig};
use tidegate::runtime::service::Service;
use tidegate::units::Seconds;

/// Remembers the tick period, to call the host only when it changes.
#[derive(Default)]
pub struct Ticker(Seconds);

impl Ticker {
    pub fn set(&mut self, period: Seconds) {
        if std::mem::replace(&mut self.0, period) != period {
            abi::set_tick_period(period);
        }
    }
}

pub struct Running {
    pub filter: Filter,
    pub ticker: Ticker,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.filter.close(abi::now());
    }
}

enum Job {
    Unconfigured,
    Filter(Rc<RefCell<Running>>),
    Service(Service, Ticker),
    Status,
}

pub struct Root {
    id: u32,
    job: Job,
    /// Present while `job` is not the one that Envoy asked for.
    refused: Option<RefusedConfig>,
}

impl Root {
    pub fn new(id: u32) -> Self {
        Self { id, job: Job::Unconfigured, refused: None }
    }
}

fn take_job(text: &Arc<Vec<u8>>, plugin_name: &str) -> Result<Job, ConfigError> {
    let config = Config::parse(text)?;
    let mut ticker = Ticker::default();
    Ok(match config.role {
        Role::Status => Job::Status,
        Role::Controller => {
            ticker.set(tidegate::runtime::tick::BUSY);
            Job::Service(Service::new(envoy::host()), ticker)
        }
        Role::Filter => {
            let filter = Filter::new(envoy::host(), config.into(), text, plugin_name, abi::now())?;
            ticker.set(filter.tick_period());
            Job::Filter(Rc::new(RefCell::new(Running { filter, ticker })))
        }
    })
}

fn fall_back(refused: &RefusedConfig) -> Job {
    let job = refused.last_accepted().and_then(|(name, text)| take_job(&text, name).ok());
    job.unwrap_or_else(|| {
        abi::set_tick_period(tidegate::runtime::tick::IDLE);
        Job::Unconfigured
    })
}

impl Context for Root {
    fn on_http_call_response(
        &mut self,
        token: u32,
        header_count: usize,
        body_size: usize,
        _: usize,
    ) {
        let map = if header_count > 0 { abi::headers(HeaderMap::CallResponse) } else { Vec::new() };
        let status =
            Headers(&header_map::decode(&map)).number(":status").map(|status| status as u16);
        let body = abi::buffer(Buffer::CallResponse, body_size);
        match &mut self.job {
            Job::Filter(running) => {
                _ = running.borrow_mut().filter.controller.reply(token, status, &body, abi::now())
            }
            Job::Service(service, _) => service.reply(token, status, &body, abi::now()),
            Job::Unconfigured | Job::Status => {}
        }
    }
}

impl RootContext for Root {
    fn on_configure(&mut self, size: usize) -> bool {
        let text = Arc::new(abi::buffer(Buffer::PluginConfig, size));
        let name = abi::property(b"plugin_name").unwrap_or_default();
        let plugin =
            Plugin { name: String::from_utf8_lossy(&name).into(), environment: abi::environment() };
        (self.job, self.refused) = match take_job(&text, &plugin.name) {
            Ok(job) => {
                plugin.note_vm(&envoy::host());
                (job, None)
            }
            Err(error) => {
                log::error!(
                    "tidegate: config refused: {}",
                    tidegate::printable(&error.to_string())
                );
                match RefusedConfig::tolerate(&envoy::host(), &text, &plugin, abi::now()) {
                    Some(refused) => (fall_back(&refused), Some(refused)),
                    None => return false,
                }
            }
        };
        true
    }

    fn on_tick(&mut self) {
        if let Some(refused) = &mut self.refused {
            refused.tick(abi::now());
        }
        match &mut self.job {
            Job::Filter(running) => {
                let running = &mut *running.borrow_mut();
                let resolved = running.filter.tick(abi::now());
                running.ticker.set(running.filter.tick_period());
                for (stream, action) in resolved {
                    if abi::switch_context(stream) && stream::apply(action) {
                        abi::resume_request();
                    }
                    abi::switch_context(self.id);
                }
            }
            Job::Service(service, ticker) => ticker.set(service.tick(abi::now())),
            Job::Unconfigured | Job::Status => {}
        }
    }

    /// A request that waits on this worker may go.
    fn on_queue_ready(&mut self, doorbell: u32) {
        abi::dequeue(doorbell);
        self.on_tick();
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }

    fn create_http_context(&self, id: u32) -> Option<Box<dyn HttpContext>> {
        Some(match &self.job {
            Job::Filter(running) => Box::new(Limited { id, running: running.clone() }),
            Job::Status => Box::new(StatusView),
            Job::Unconfigured | Job::Service(..) => Box::new(PassThrough),
        })
    }
}
