//! The only program of Turnpoint's that links to ZFS's libraries.

use std::{
    ffi::CString,
    fs::File,
    io::{self, ErrorKind, Write},
    os::fd::AsRawFd,
    process::ExitCode,
};

use nvpair::NvList;
use turnpoint_zfs::{GREETING, Reply, Request};
use zfs_core::{DataSetType, SendFlags, Zfs};

const EPERM: i32 = 1;
const ENOENT: i32 = 2;
const EIO: i32 = 5;
/// The most that ZFS allows a channel program by default.
const MAX_INSTRUCTIONS: u64 = 100_000_000;
const MAX_BYTES: u64 = 100 << 20;
/// libzfs_core cannot read or list, but a channel program can. It puts a newline after each answer.
const QUERY: &str = r#"
local given = ...
local name, found = given.name, {}
if not zfs.exists(name) then return end
if given.verb == "get" then
    for property in string.gmatch(given.properties, "%S+") do
        found[#found + 1] = tostring((zfs.get_prop(name, property)) or "") .. "\n"
    end
elseif given.verb == "children" then
    for child in zfs.list.children(name) do found[#found + 1] = child .. "\n" end
else
    for snapshot in zfs.list.snapshots(name) do
        found[#found + 1] = zfs.get_prop(snapshot, "createtxg") .. " " .. snapshot .. "\n"
    end
end
return table.concat(found)
"#;

struct Helper {
    zfs: Zfs,
    pool: String,
}

fn main() -> ExitCode {
    let mut arguments = std::env::args_os().skip(1);
    let dataset = arguments.next().and_then(|name| name.into_string().ok());
    let Some(dataset) = dataset.filter(|name| !name.starts_with('-')) else {
        eprintln!("{GREETING}: `turnpoint serve --zfs DATASET` runs this program");
        return ExitCode::FAILURE;
    };
    let lock = arguments.next().map(File::open).transpose();
    match lock.and_then(|lock| serve(&dataset, lock)) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn serve(dataset: &str, lock: Option<File>) -> io::Result<()> {
    lock.iter().try_for_each(File::lock_shared)?;
    let zfs =
        Zfs::new().map_err(|cause| io::Error::other(format!("cannot open /dev/zfs: {cause}")))?;
    let helper = Helper { zfs, pool: dataset.split('/').next().unwrap_or_default().into() };
    writeln!(io::stdout(), "{GREETING}")?;
    for line in io::stdin().lines() {
        let request: Request = serde_json::from_str(&line?)?;
        let reply: Reply = match request.keeps_within(dataset) {
            true => helper.answer(request).map_err(|error| error.raw_os_error().unwrap_or(EIO)),
            false => Err(EPERM),
        };
        writeln!(io::stdout(), "{}", serde_json::to_string(&reply)?)?;
    }
    Ok(())
}

impl Helper {
    fn answer(&self, request: Request) -> io::Result<Vec<String>> {
        let zfs = &self.zfs;
        match request {
            Request::Create(name) => zfs.create(name, DataSetType::Zfs, &NvList::new()),
            Request::Clone { name, origin } => zfs.clone_dataset(name, origin, &mut NvList::new()),
            Request::Snapshot(name) => zfs.snapshot([name]).map_err(first_cause),
            Request::DestroySnapshots(names) => {
                // zfs-core panics if the pool is gone.
                self.query("get", &self.pool, "")?;
                zfs.destroy_snaps(names, zfs_core::Defer::No).map_err(|(cause, _)| cause)
            }
            Request::Destroy(name) => zfs.destroy(name),
            Request::Rename { name, to } => zfs.rename(name, to),
            Request::Promote(name) => zfs.promote(name, &mut [0; 256]),
            Request::RollBack(name) => {
                zfs.rollback_to(name.split('@').next().unwrap_or_default(), &*name)
            }
            Request::Sync => zfs.sync(&*self.pool, false),
            Request::Send { name, from, pipe } => {
                // zfs-core would free its own copy of a `&str` before the call.
                let (from, pipe) = (CString::new(from)?, File::options().write(true).open(pipe)?);
                let flags = SendFlags {
                    embed_data: true,
                    large_block: true,
                    compress: true,
                    ..Default::default()
                };
                zfs.send(name, Some(from.as_c_str()), pipe.as_raw_fd(), flags)
            }
            Request::Get { name, properties } => {
                return self.query("get", &name, &properties.join(" "));
            }
            Request::Children(name) => return self.query("children", &name, ""),
            Request::Snapshots(name) => {
                let found = self.query("snapshots", &name, "")?;
                let mut found: Vec<_> = found.iter().filter_map(|it| it.split_once(' ')).collect();
                found.sort_by_key(|(created, _)| (created.len(), *created));
                return Ok(found.into_iter().map(|(_, name)| name.into()).collect());
            }
        }
        .map(|()| Vec::new())
    }

    fn query(&self, verb: &str, name: &str, properties: &str) -> io::Result<Vec<String>> {
        let mut given = NvList::new();
        for (key, value) in [("verb", verb), ("name", name), ("properties", properties)] {
            given.insert(key, value)?;
        }
        let output = self.zfs.channel_program_nosync(
            &*self.pool,
            QUERY,
            MAX_INSTRUCTIONS,
            MAX_BYTES,
            &given,
        )?;
        let answer = output.iter().find(|pair| pair.name() == c"return");
        match answer.map(|pair| pair.data()) {
            Some(nvpair::NvData::Str(text)) => {
                Ok(text.to_string_lossy().lines().map(String::from).collect())
            }
            _ => Err(io::Error::from_raw_os_error(ENOENT)),
        }
    }
}

fn first_cause(error: zfs_core::Error) -> io::Error {
    match error {
        zfs_core::Error::Io { source } => source,
        zfs_core::Error::List { source } => {
            source.iter().next().map_or(io::Error::from_raw_os_error(EIO), |(_, cause)| cause)
        }
    }
}
