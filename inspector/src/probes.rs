//! Loads the probes, attaches them, and owns their maps.

use std::{
    collections::HashMap,
    io,
    os::fd::AsFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use aya::{
    Ebpf, EbpfLoader,
    maps::{self, MapData, RingBuf},
    programs::RawTracePoint,
};
use aya_log::EbpfLogger;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use turnpoint_inspector_common::{Activity, Event, SocketOwner, Watch};

use crate::{events::Events, layout};

/// What a hook is a witness to. Without one, the inspector says "unknown" of that subject.
#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Files,
    Processes,
}

/// Each tracepoint, its program, and its subject.
const HOOKS: [(&str, &str, Subject); 13] = [
    ("ctime_ns_xchg", "ctime_updated", Subject::Files),
    ("ctime_xchg_skip", "ctime_updated", Subject::Files),
    ("inode_set_ctime_to_ts", "ctime_set", Subject::Files),
    ("btrfs_inode_new", "inode_born", Subject::Files),
    ("btrfs_inode_evict", "inode_evicted", Subject::Files),
    ("sched_process_fork", "spawned", Subject::Processes),
    ("sched_process_exec", "spawned", Subject::Processes),
    ("sched_process_exit", "exited", Subject::Processes),
    ("sched_switch", "switched", Subject::Processes),
    ("signal_generate", "signalled", Subject::Processes),
    ("sk_data_ready", "socket_changed", Subject::Processes),
    ("inet_sock_set_state", "socket_changed", Subject::Processes),
    ("mmap_lock_start_locking", "memory_locked", Subject::Processes),
];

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
    missing: Vec<&'static str>,
    /// The probes stay attached for as long as this lives.
    _programs: Ebpf,
}

pub(crate) struct Shared {
    pub watches: maps::HashMap<MapData, u64, Watch>,
    pub activity: maps::HashMap<MapData, u64, Activity>,
    pub sockets: maps::HashMap<MapData, u64, SocketOwner>,
    ring: RingBuf<MapData>,
    /// By cgroup id.
    pub events: HashMap<u64, Events>,
}

impl Inspector {
    /// A hook that the kernel lacks, or that is named in `without`, is done without.
    pub fn load(without: &[String]) -> Result<Arc<Self>, Error> {
        if let Some(name) = without.iter().find(|name| HOOKS.iter().all(|hook| hook.0 != *name)) {
            return Err(Error::NoSuchHook(name.clone()));
        }
        let (layout, has_btrfs) = layout::resolve().map_err(Error::Load)?;
        let object = aya::include_bytes_aligned!("../../kernel-assets/probes.bpf.o");
        let mut programs = EbpfLoader::new()
            .override_global("LAYOUT", &layout, true)
            .load(object)
            .map_err(failed)?;
        let mut logger = EbpfLogger::init(&mut programs).map_err(failed)?;

        let mut missing = Vec::new();
        for (hook, program, subject) in HOOKS {
            if without.iter().any(|name| name == hook) || subject == Subject::Files && !has_btrfs {
                missing.push(hook);
            } else if let Err(error) = attach(&mut programs, program, hook) {
                tracing::warn!(hook, %error, "a hook is missing, so more will be saved");
                missing.push(hook);
            }
        }

        let mut take =
            |name| programs.take_map(name).ok_or_else(|| failed(format!("no map {name}")));
        let shared = Shared {
            watches: take("WATCHES")?.try_into().map_err(failed)?,
            activity: take("ACTIVITY")?.try_into().map_err(failed)?,
            sockets: take("SOCKETS")?.try_into().map_err(failed)?,
            ring: take("EVENTS")?.try_into().map_err(failed)?,
            events: HashMap::new(),
        };
        let ring = shared.ring.as_fd().try_clone_to_owned().map_err(failed)?;
        let inspector = Arc::new(Self { shared: Mutex::new(shared), missing, _programs: programs });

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
        std::thread::Builder::new().name("inspector".into()).spawn(make_room).map_err(failed)?;
        Ok(inspector)
    }

    pub fn hooks(&self) -> impl Iterator<Item = &'static str> {
        HOOKS.into_iter().map(|hook| hook.0).filter(|hook| !self.missing.contains(hook))
    }

    pub fn missing_hooks(&self) -> &[&'static str] {
        &self.missing
    }

    pub(crate) fn sees(&self, subject: Subject) -> bool {
        HOOKS.iter().all(|hook| hook.2 != subject || !self.missing.contains(&hook.0))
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

fn attach(programs: &mut Ebpf, name: &str, hook: &str) -> io::Result<()> {
    let program = programs.program_mut(name).ok_or(io::ErrorKind::NotFound)?;
    let program: &mut RawTracePoint = program.try_into().map_err(io::Error::other)?;
    if program.fd().is_err() {
        program.load().map_err(io::Error::other)?;
    }
    program.attach(hook).map(drop).map_err(io::Error::other)
}

fn failed(cause: impl ToString) -> Error {
    Error::Load(cause.to_string())
}
