//! Loads the probes, attaches them, and owns their maps.

use std::{
    collections::HashMap,
    io,
    os::fd::AsFd,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use aya::{
    Ebpf, EbpfLoader,
    maps::{self, MapData, RingBuf},
    programs::Program,
};
use aya_log::EbpfLogger;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use turnpoint_inspector_common::{
    Activity, Event, FILTER_SLOTS, MAX_WATCHES, SocketOwner, Watch, counter,
};

use crate::{
    events::Events,
    hooks::{self, Filesystem, Hook, NEEDS, Need, Subject},
    layout, sys,
};

const KPROBE_DEVICE: &str = "/sys/bus/event_source/devices/kprobe";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot load the probes: {0}; they need root and an x86-64 kernel with \
         CONFIG_DEBUG_INFO_BTF and CONFIG_MEMCG"
    )]
    Load(String),
    #[error("there is no hook called {0:?}; `turnpoint status` lists them")]
    NoSuchHook(String),
}

pub struct Inspector {
    shared: Mutex<Shared>,
    hooks: Vec<&'static str>,
    unmet: Vec<&'static Need>,
    /// The probes stay attached for as long as this lives.
    programs: Ebpf,
}

/// Neither hides a change: each leaves a turn to the filesystem's diff, or saves its processes.
pub struct Overload {
    pub events_lost: u64,
    /// Times that a sandbox had more events or sockets than one may.
    pub limits_reached: u64,
}

pub(crate) struct Shared {
    pub watches: maps::HashMap<MapData, u64, Watch>,
    pub activity: maps::HashMap<MapData, u64, Activity>,
    pub sockets: maps::HashMap<MapData, u64, SocketOwner>,
    pub socket_limits_reached: u64,
    filter: maps::Array<MapData, u32>,
    counters: maps::PerCpuArray<MapData, u64>,
    ring: RingBuf<MapData>,
    /// By cgroup id.
    pub events: HashMap<u64, Events>,
}

impl Shared {
    /// Makes room for a sandbox, whose own [`Watch`] is then to be written.
    pub fn add(&mut self, cgroup: u64, restartable: Option<u64>) -> io::Result<()> {
        let full = |cause| {
            io::Error::other(format!("{cause}; a daemon watches up to {MAX_WATCHES} sandboxes"))
        };
        if restartable.is_none() && self.activity.get(&cgroup, 0).is_ok() {
            return Err(io::Error::other("it is being watched already"));
        }
        self.activity.insert(cgroup, Activity::default(), 0).map_err(full)?;
        if let Some(id) = restartable {
            self.watches
                .insert(id, Watch { owner: cgroup, ..Watch::default() }, 0)
                .map_err(full)?;
        }
        [cgroup].into_iter().chain(restartable).try_for_each(|id| self.count_in_filter(id, 1))
    }

    pub fn remove(&mut self, cgroup: u64, restartable: Option<u64>) {
        for id in [cgroup].into_iter().chain(restartable) {
            let _ = (self.watches.remove(&id), self.count_in_filter(id, -1));
        }
        let _ = self.activity.remove(&cgroup);
        self.events.remove(&cgroup);
    }

    fn count_in_filter(&mut self, cgroup: u64, change: i32) -> io::Result<()> {
        let slot = cgroup as u32 % FILTER_SLOTS;
        let count = self.filter.get(&slot, 0).map_err(io::Error::other)?;
        self.filter.set(slot, count.saturating_add_signed(change), 0).map_err(io::Error::other)
    }
}

impl Inspector {
    /// A hook that the kernel lacks, or that is named in `without`, is done without.
    pub fn load(filesystem: Filesystem, without: &[String]) -> Result<Arc<Self>, Error> {
        let (inspector, keep_draining) = Self::load_without_a_thread(filesystem, without)?;
        std::thread::Builder::new()
            .name("inspector".into())
            .spawn(keep_draining)
            .map_err(failed)?;
        Ok(inspector)
    }

    /// Also returns the work that makes room for events, which needs a thread of its own.
    pub fn load_without_a_thread(
        filesystem: Filesystem,
        without: &[String],
    ) -> Result<(Arc<Self>, impl FnOnce() + Send + use<>), Error> {
        let is_known = |name: &str| NEEDS.iter().flat_map(Need::names).any(|hook| hook == name);
        if let Some(name) = without.iter().find(|name| !is_known(name)) {
            return Err(Error::NoSuchHook(name.clone()));
        }
        let (layout, has_btrfs) = layout::resolve().map_err(Error::Load)?;
        let object = aya::include_bytes_aligned!("../../kernel-assets/probes.bpf.o");
        let mut programs = EbpfLoader::new()
            .override_global("LAYOUT", &layout, true)
            .load(object)
            .map_err(failed)?;
        let mut logger = EbpfLogger::init(&mut programs).map_err(failed)?;

        let (mut hooks, mut unmet) = (Vec::new(), Vec::new());
        let subjects = [Subject::Files(filesystem), Subject::Processes];
        for need in NEEDS.iter().filter(|need| subjects.contains(&need.subject)) {
            let is_allowed = |choice: &&&[Hook]| {
                (has_btrfs || need.subject != Subject::Files(Filesystem::Btrfs))
                    && choice.iter().all(|hook| without.iter().all(|name| name != hook.0))
            };
            let mut choices = need.choices.iter().filter(is_allowed);
            if !choices.any(|choice| attach_all(&mut programs, choice, &mut hooks)) {
                let hooks = Vec::from_iter(need.names());
                tracing::warn!(?hooks, "hooks are missing, so more will be saved");
                unmet.push(need);
            }
        }

        let mut take =
            |name| programs.take_map(name).ok_or_else(|| failed(format!("no map {name}")));
        let shared = Shared {
            watches: take("WATCHES")?.try_into().map_err(failed)?,
            activity: take("ACTIVITY")?.try_into().map_err(failed)?,
            sockets: take("SOCKETS")?.try_into().map_err(failed)?,
            socket_limits_reached: 0,
            filter: take("FILTER")?.try_into().map_err(failed)?,
            counters: take("COUNTERS")?.try_into().map_err(failed)?,
            ring: take("EVENTS")?.try_into().map_err(failed)?,
            events: HashMap::new(),
        };
        let ring = shared.ring.as_fd().try_clone_to_owned().map_err(failed)?;
        let inspector = Arc::new(Self { shared: Mutex::new(shared), hooks, unmet, programs });

        let weak = Arc::downgrade(&inspector);
        let make_room = move || {
            while weak.upgrade().map(|inspector| inspector.drained().events.len()).is_some() {
                logger.flush();
                // Batches: the ring reads as ready from its first event on.
                std::thread::sleep(std::time::Duration::from_millis(5));
                let second = Timespec { tv_sec: 1, tv_nsec: 0 };
                let _ = poll(&mut [PollFd::new(&ring, PollFlags::IN)], Some(&second));
            }
        };
        Ok((inspector, make_room))
    }

    pub fn hooks(&self) -> &[&'static str] {
        &self.hooks
    }

    /// Those that it lacks, and has nothing in place of.
    pub fn missing_hooks(&self) -> Vec<&'static str> {
        let wanted = self.unmet.iter().flat_map(|need| need.preferred());
        wanted.filter(|hook| !self.hooks.contains(hook)).collect()
    }

    pub fn overload(&self) -> Overload {
        let shared = self.shared();
        let sum = |index| shared.counters.get(&index, 0).map_or(0, |counts| counts.iter().sum());
        Overload {
            events_lost: sum(counter::EVENTS_LOST) + self.skipped_runs().unwrap_or(0),
            limits_reached: sum(counter::LIMITS_REACHED) + shared.socket_limits_reached,
        }
    }

    /// How often the kernel has not run a probe, because it was already running on that processor.
    pub(crate) fn skipped_runs(&self) -> io::Result<u64> {
        let loaded = self.programs.programs().filter_map(|(_, program)| program.fd().ok());
        loaded.map(|program| sys::recursion_misses(program.as_fd())).sum()
    }

    pub(crate) fn sees_files(&self) -> bool {
        self.unmet.iter().all(|need| need.subject == Subject::Processes)
    }

    pub(crate) fn sees_processes(&self) -> bool {
        self.unmet.iter().all(|need| need.subject != Subject::Processes)
    }

    pub(crate) fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// With every event so far handed to its cgroup.
    pub(crate) fn drained(&self) -> MutexGuard<'_, Shared> {
        let mut guard = self.shared();
        let Shared { ring, events, .. } = &mut *guard;
        // A busy neighbour could keep the ring from ever being empty.
        for _ in 0..turnpoint_inspector_common::RING_BYTES as usize / size_of::<Event>() {
            let Some(item) = ring.next() else { break };
            assert_eq!(item.len(), size_of::<Event>());
            // SAFETY: the item is as long as an `Event`, which is plain data.
            let event = unsafe { item.as_ptr().cast::<Event>().read_unaligned() };
            if let Some(events) = events.get_mut(&event.cgroup) {
                events.add(event.kind, event.subject);
            }
        }
        guard
    }
}

/// What it attaches before a failure stays, and only sees more.
fn attach_all(programs: &mut Ebpf, choice: &[Hook], attached: &mut Vec<&'static str>) -> bool {
    for &(hook, program) in choice {
        if attached.contains(&hook) {
            continue;
        }
        if let Err(error) = attach(programs, program, hook) {
            tracing::debug!(hook, %error, "the kernel does not offer a hook");
            return false;
        }
        attached.push(hook);
    }
    true
}

fn attach(programs: &mut Ebpf, name: &str, hook: &str) -> Result<(), Box<dyn std::error::Error>> {
    let program = programs.program_mut(name).ok_or("there is no such program")?;
    let is_loaded = program.fd().is_ok();
    match (program, hooks::function(hook)) {
        (Program::RawTracePoint(program), None) => {
            (!is_loaded).then(|| program.load()).transpose()?;
            program.attach(hook)?;
        }
        // Without this device, a kprobe would be made in tracefs, and outlive the daemon.
        (Program::KProbe(program), Some(function)) if Path::new(KPROBE_DEVICE).exists() => {
            (!is_loaded).then(|| program.load()).transpose()?;
            program.attach(function, 0)?;
        }
        _ => return Err("there are no kprobes".into()),
    }
    Ok(())
}

fn failed(cause: impl ToString) -> Error {
    Error::Load(cause.to_string())
}
