//! `turnpoint bench --engine`: what a checkpoint and a restore take against the stock baseline, and
//! whether that grows with a sandbox's age or with its neighbours.

mod restores;
mod scale;

use std::{pin::pin, rc::Rc};

use anyhow::{Result, ensure};
use serde::Serialize;
use turnpoint_harness::tools::Outcome;
use turnpoint_proto::v1::{CreateRequest, ExecRequest, Limits, Policy};

use crate::{
    Progress, Table, Tools,
    hosts::{Host, Ours, Yard, own_command},
    report::short,
    rig::{Daemon, Machine, Scratch},
};

const MEMORY_MIB: u64 = 2048;

pub struct Sizes {
    /// It needs bash, Python and redis.
    pub rootfs: String,
    /// How often each figure alternates with its baseline.
    pub rounds: usize,
    /// Of turns, and of sleeping sandboxes, to compare with ten. With 0, that part is left out.
    pub many: usize,
}

#[derive(Serialize)]
pub struct Figures {
    machine: Machine,
    figures: Vec<Figure>,
}

#[derive(Serialize)]
struct Figure {
    measure: String,
    unit: &'static str,
    against: String,
    ours: Spread,
    baseline: Spread,
    /// Of the medians.
    ratio: f64,
}

#[derive(Clone, Copy, Serialize)]
struct Spread {
    least: f64,
    median: f64,
    most: f64,
}

/// What a sandbox has running.
#[derive(Clone, Copy)]
struct Subject {
    name: &'static str,
    start: &'static str,
    /// It succeeds only if the server answers.
    ask: &'static str,
}

const PYTHON: Subject = Subject {
    name: "a Python server",
    start: "setsid -f python3 -m http.server 8000 </dev/null &>/dev/null
        until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.05; done",
    ask: "exec 3<>/dev/tcp/127.0.0.1/8000; printf 'HEAD /etc/passwd HTTP/1.0\r\n\r\n' >&3
        read -r _ code _ <&3; [ $code = 200 ]",
};

struct Bench<'a> {
    sizes: &'a Sizes,
    scratches: &'a [Scratch; 2],
    tools: &'a Tools,
    tell: &'a dyn Fn(Progress),
    figures: Vec<Figure>,
}

/// All that it made is removed, also if `stop` completes first.
pub async fn measure(
    sizes: &Sizes,
    tools: &Tools,
    stop: impl Future<Output = ()>,
    tell: &dyn Fn(Progress),
) -> Result<Figures> {
    Yard::check_programs()?;
    let scratches = [Scratch::make(tools).await?, Scratch::make(tools).await?];
    let mut bench = Bench { sizes, scratches: &scratches, tools, tell, figures: Vec::new() };
    let parts = async {
        bench.restores().await?;
        if sizes.many > 0 { bench.scale().await } else { Ok(()) }
    };
    let mut measured = tokio::select! { done = parts => done, () = pin!(stop) => Ok(()) };
    let figures = bench.figures;
    for scratch in scratches {
        measured = measured.and(scratch.remove(tools).await);
    }
    measured.and_then(|()| Ok(Figures { machine: Machine::this()?, figures }))
}

impl Bench<'_> {
    /// A daemon in one of the scratch folders, and a sandbox in it that runs nothing.
    async fn origin(&self, scratch: usize, options: &[&str]) -> Result<(Rc<Daemon>, Ours)> {
        (self.tell)(Progress::Doing("importing the root tree".into()));
        let daemon = Rc::new(Daemon::start(self.tools, &self.scratches[scratch], options).await?);
        let request = CreateRequest {
            rootfs: self.sizes.rootfs.clone(),
            limits: Some(Limits { memory_bytes: Some(MEMORY_MIB << 20), ..Limits::default() }),
            policy: Some(Policy { manual_recovery: true, ..Policy::default() }),
            ..CreateRequest::default()
        };
        Ok((daemon.clone(), Ours::create(daemon, request).await?))
    }

    fn add(&mut self, measure: String, unit: &'static str, against: &str, samples: [&[f64]; 2]) {
        let [ours, baseline] = samples.map(Spread::of);
        let (against, ratio) = (against.into(), ours.median / baseline.median);
        (self.tell)(Progress::Did(format!("{measure}: {ours} {unit}, against {baseline}")));
        self.figures.push(Figure { measure, unit, against, ours, baseline, ratio });
    }
}

async fn bash(host: &dyn Host, script: &str) -> Result<()> {
    let argv = ["bash", "-ec", script].map(String::from).into();
    let request = ExecRequest { argv, timeout_ms: 120_000, ..ExecRequest::default() };
    let outcome = Outcome::from(own_command(host, request).await?);
    ensure!(outcome.is_ok(), "`{script}` failed: {}", outcome.why);
    Ok(())
}

impl Spread {
    fn of(samples: &[f64]) -> Self {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        Self { least: sorted[0], median: sorted[sorted.len() / 2], most: sorted[sorted.len() - 1] }
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} ({} to {})", short(self.median), short(self.least), short(self.most))
    }
}

impl Figures {
    pub fn table(&self) -> Table {
        let head = ["measure", "median (range)", "against", "median (range)", "ratio"];
        let rows = self.figures.iter().map(|it| {
            let ratio = match it.ratio {
                ..0.6 => format!("1/{:.1}", it.ratio.recip()),
                other => format!("{other:.2}"),
            };
            let [ours, baseline] =
                [it.ours, it.baseline].map(|spread| format!("{spread} {}", it.unit));
            vec![it.measure.clone(), ours, it.against.clone(), baseline, ratio]
        });
        let rows = [head.map(String::from).into()].into_iter().chain(rows).collect();
        Table { title: format!("{} cores of {}", self.machine.cores, self.machine.cpu), rows }
    }
}
