//! A throwaway PostgreSQL server, reached only through a socket in its own private directory.

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use std::fs::{File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use tempfile::TempDir;
use tidegate_lab::eventually;
use tokio_postgres::{Config, NoTls};

/// PostgreSQL refuses to run as root, so root runs it as this user and group.
const NOBODY: u32 = 65_534;
const USER: &str = "shop";

/// Stopped and removed when dropped.
pub struct Postgres {
    server: Child,
    dir: TempDir,
}

impl Postgres {
    pub async fn start() -> Result<Self> {
        let dir = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir()?;
        let (home, is_root) = (dir.path(), geteuid().is_root());
        let programs = installed_programs()?;
        if is_root {
            chown(home, Some(NOBODY), Some(NOBODY))?;
        }
        let command = |program| {
            let mut command = Command::new(programs.join(program));
            command.current_dir(home).args(["-D", "data"]);
            if is_root {
                command.uid(NOBODY).gid(NOBODY);
            }
            command
        };
        create_database(command("initdb")).await?;
        let log = home.join("postgres.log");
        let server = command("postgres")
            .args(["-c", "listen_addresses=", "-c", "fsync=off", "-k"])
            .arg(home)
            .stderr(File::create(&log)?)
            .spawn()?;
        let postgres = Self { server, dir };
        let config = postgres.config();
        eventually("PostgreSQL", async || config.connect(NoTls).await.ok().map(drop))
            .await
            .with_context(|| std::fs::read_to_string(log).unwrap_or_default())?;
        Ok(postgres)
    }

    pub fn config(&self) -> Config {
        let mut config = Config::new();
        config.host_path(self.dir.path()).user(USER).dbname("postgres");
        config
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // On this signal it ends its own children at once. Killed, it would leave them running.
        let _ = kill(Pid::from_raw(self.server.id().cast_signed()), Signal::SIGQUIT);
        let _ = self.server.wait();
    }
}

fn installed_programs() -> Result<PathBuf> {
    let initdb =
        which::which("initdb").context("no initdb: use make, or put PostgreSQL on PATH")?;
    Ok(initdb.canonicalize()?.with_file_name(""))
}

async fn create_database(initdb: Command) -> Result<()> {
    let mut initdb = tokio::process::Command::from(initdb);
    initdb.args(["--no-sync", "--no-locale", "--auth=trust", "-U", USER]).kill_on_drop(true);
    let output = initdb.output().await.with_context(|| format!("running {:?}", initdb.as_std()))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
