//! What this host has that a process image may come to depend on.

use turnpoint_model::Traits;

use crate::Engine;

impl Engine {
    pub fn traits(&self) -> Traits {
        Traits { firecracker: self.runtimes.microvms.snapshot_format(), ..self.traits.clone() }
    }
}

pub fn of_this_host(criu_version: &str, is_on_zfs: bool) -> Traits {
    let (vendor, features) = processor();
    Traits {
        vendor,
        features: features.into_iter().collect(),
        kernel: major_and_minor(&rustix::system::uname().release().to_string_lossy()),
        criu: major_and_minor(criu_version),
        firecracker: None,
        filesystem: if is_on_zfs { "ZFS" } else { "btrfs" }.into(),
    }
}

/// Its vendor, and the instructions that a program may have chosen to use.
pub fn processor() -> (String, Vec<String>) {
    macro_rules! detected {
            ($($name:tt)*) => { [$(std::arch::is_x86_feature_detected!($name).then_some($name)),*] };
        }
    let features = detected!(
        "adx" "aes" "avx" "avx2" "avx512bf16" "avx512bitalg" "avx512bw" "avx512cd" "avx512dq"
        "avx512f" "avx512fp16" "avx512ifma" "avx512vbmi" "avx512vbmi2" "avx512vl" "avx512vnni"
        "avx512vp2intersect" "avx512vpopcntdq" "avxvnni" "bmi1" "bmi2" "cmpxchg16b" "f16c" "fma"
        "gfni" "lzcnt" "movbe" "pclmulqdq" "popcnt" "rdrand" "rdseed" "rtm" "sha" "sse3" "sse4.1"
        "sse4.2" "sse4a" "ssse3" "vaes" "vpclmulqdq" "xsave" "xsavec" "xsaveopt" "xsaves"
    );
    let maker = std::arch::x86_64::__cpuid(0);
    let vendor = [maker.ebx, maker.edx, maker.ecx].map(u32::to_le_bytes);
    let vendor = String::from_utf8_lossy(vendor.as_flattened()).into();
    let features = features.into_iter().flatten().map(String::from).collect();
    (vendor, features)
}

fn major_and_minor(version: &str) -> [u32; 2] {
    let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map_while(|it| it.parse().ok());
    [(); 2].map(|()| numbers.next().unwrap_or(0))
}
