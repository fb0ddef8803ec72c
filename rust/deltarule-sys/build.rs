//! Links the static library: the one in DELTARULE_LIB_DIR, or else one built here with CMake.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

fn setting(name: &str) -> Option<String> {
    println!("cargo:rerun-if-env-changed={name}");
    env::var(name).ok()
}

fn run(command: &mut Command) {
    let status = command.status().expect("deltarule-sys needs cmake on the PATH");
    assert!(status.success(), "{command:?} failed");
}

/// Returns the folder of the installed libraries.
fn build(cuda: bool) -> PathBuf {
    let tree = Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap()).join("../..");
    for part in ["CMakeLists.txt", "adapters", "cmake", "include", "src"] {
        println!("cargo:rerun-if-changed={}", tree.join(part).display());
    }
    let prefix = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    let folder = prefix.join("build");
    let cmake = |step: &str| {
        let mut command = Command::new("cmake");
        command.arg(step).arg(&folder);
        command
    };
    run(cmake("-B")
        .arg("-S")
        .arg(&tree)
        .args(["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_INSTALL_LIBDIR=lib"])
        .arg(if cuda { "-DDELTARULE_CUDA=ON" } else { "-DDELTARULE_CUDA=OFF" })
        .args(setting("CMAKE_ARGS").unwrap_or_default().split_whitespace()));
    run(cmake("--build").arg("--parallel").arg(env::var_os("NUM_JOBS").unwrap()));
    run(cmake("--install").arg("--prefix").arg(&prefix));
    prefix.join("lib")
}

fn main() {
    let cuda = env::var_os("CARGO_FEATURE_CUDA").is_some();
    let libraries = match setting("DELTARULE_LIB_DIR") {
        Some(folder) => {
            println!("cargo:rerun-if-changed={folder}/libdeltarule.a");
            fs::canonicalize(folder).expect("DELTARULE_LIB_DIR: expected a folder")
        }
        None => build(cuda),
    };
    let package = fs::read_to_string(libraries.join("pkgconfig/deltarule.pc"))
        .expect("DELTARULE_LIB_DIR: expected the folder where libdeltarule.a is installed");
    let runtimes = package.lines().find_map(|line| line.strip_prefix("Libs.private:")).unwrap();
    assert!(
        !cuda || runtimes.contains("cudart"),
        "DELTARULE_LIB_DIR: expected a build with CUDA for the feature `cuda`, got one without"
    );
    println!("cargo:rustc-link-search=native={}", libraries.display());
    println!("cargo:rustc-link-lib=static=deltarule");
    println!("cargo:rustc-flags={runtimes}");
}
