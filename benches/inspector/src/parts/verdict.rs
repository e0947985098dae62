//! A read-only turn's verdict, against the time that runc keeps the same sandbox frozen.

use anyhow::Result;

use super::{Part, flush};
use crate::{
    Options,
    daemon::Daemon,
    report::Report,
    runc::Container,
    sandbox::{SLEEP, Sandbox},
};

const TARGET: f64 = 1.0 / 300.0;

/// Under runc's default spec only `/dev/shm` can be written to, and no process can change its user.
const NGINX: &str = "
cat >/dev/shm/nginx.conf <<END
daemon off; user root; worker_processes 2; pid /dev/shm/nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path /dev/shm; proxy_temp_path /dev/shm; fastcgi_temp_path /dev/shm;
    uwsgi_temp_path /dev/shm; scgi_temp_path /dev/shm;
    server { listen 127.0.0.1:8080; }
}
END
exec nginx -e stderr -c /dev/shm/nginx.conf";

const SURVIVORS: [(&str, &[&str]); 3] = [
    ("sleep", SLEEP),
    ("python", &["python3", "-B", "-c", "import time; time.sleep(86400)"]),
    ("nginx", &["sh", "-ec", NGINX]),
];

pub fn run(options: &Options, daemon: &Daemon, report: &mut Report) -> Result<()> {
    for (name, survivor) in SURVIVORS {
        // First, so that it has long been asleep when the sandbox is.
        let container = Container::start(options, &daemon.scratch, name, survivor)?;
        let sandbox = Sandbox::at_rest(daemon, name, &options.rootfs, survivor)?;
        // The first one fills caches.
        container.checkpoint()?;
        flush(&daemon.scratch)?;

        let (mut verdicts_ms, mut frozen_ms, mut paused_ms) = (vec![], vec![], vec![]);
        for _ in 0..options.rounds {
            frozen_ms.push(container.checkpoint()?);
            paused_ms.push(container.paused_ms()?);
            verdicts_ms.extend(sandbox.verdicts_ms(options)?);
        }
        for (baseline, baseline_ms) in [("paused", paused_ms), ("CRIU alone", frozen_ms)] {
            let case = format!("{name}, {baseline}");
            report.add(Part::Verdict, &case, &verdicts_ms, &baseline_ms, Some(TARGET));
        }
    }
    Ok(())
}
