//! Redis or Valkey as a child process.

use anyhow::{Context, Result};
use redis::FromRedisValue;
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use tempfile::TempDir;
use tidegate_lab::{Port, eventually};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Kind {
    Redis,
    Valkey,
}

/// Killed when dropped.
pub struct Store {
    command: Command,
    child: Option<Child>,
    port: Port,
    login: String,
    _dir: TempDir,
}

impl Store {
    pub async fn start(kind: Kind) -> Result<Self> {
        Self::start_with(kind, &[]).await
    }

    pub async fn start_with(kind: Kind, args: &[&str]) -> Result<Self> {
        let (port, dir) = (Port::reserve()?, tempfile::tempdir()?);
        let mut command = Command::new(match kind {
            Kind::Redis => "redis-server",
            Kind::Valkey => "valkey-server",
        });
        command.args([
            "--bind",
            "127.0.0.1",
            "--save",
            "",
            "--port",
            &port.address().port().to_string(),
        ]);
        command.args(args).current_dir(&dir).stdout(Stdio::null());
        let mut store = Self { command, child: None, port, login: String::new(), _dir: dir };
        store.restart().await?;
        Ok(store)
    }

    /// Comes back empty, on the same port.
    pub async fn restart(&mut self) -> Result<()> {
        self.kill();
        self.child = Some(self.command.spawn().context("cannot run the store: use make")?);
        eventually("the store", async || TcpStream::connect(self.address()).ok()).await?;
        Ok(())
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Connects with this password from now on.
    pub fn require_password(&mut self, password: &str) -> Result<()> {
        self.run(&format!("CONFIG SET requirepass {password} masterauth {password}"))?;
        self.login = format!(":{password}@");
        Ok(())
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn connect(&self) -> Result<redis::Connection> {
        Ok(redis::Client::open(format!("redis://{}{}", self.login, self.address()))?
            .get_connection()?)
    }

    /// Runs a command whose words are separated by spaces.
    pub fn ask<T: FromRedisValue>(&self, command: &str) -> Result<T> {
        let words: Vec<_> = command.split(' ').collect();
        Ok(redis::Cmd::new().arg(words).query(&mut self.connect()?)?)
    }

    pub fn run(&self, command: &str) -> Result<()> {
        self.ask(command)
    }

    /// A number from `INFO`.
    pub fn info(&self, name: &str) -> Result<f64> {
        self.ask::<redis::InfoDict>("INFO")?
            .get(name)
            .with_context(|| format!("INFO has no {name}"))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.kill();
    }
}
