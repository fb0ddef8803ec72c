//! Has the C compiler compare this crate's structs and constants with the headers.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use deltarule_sys::*;

macro_rules! layouts {
    ($($name:ident: $($field:ident)*;)*) => {
        vec![$(
            format!("sizeof({}) == {}", stringify!($name), size_of::<$name>()),
            $(format!(
                "offsetof({0}, {1}) == {2} && sizeof((({0}*)0)->{1}) == {3}",
                stringify!($name),
                stringify!($field),
                offset_of!($name, $field),
                size_of_val(&$name::default().$field)
            ),)*
        )*]
    };
}

fn c_agrees(claims: &[String]) -> bool {
    let include = concat!(env!("CARGO_MANIFEST_DIR"), "/../../include");
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-", "-I", include])
        .args(["-include", "deltarule/backward.h", "-include", "deltarule/serving.h"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    for claim in claims {
        let source = compiler.stdin.as_mut().unwrap();
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }
    compiler.wait().unwrap().success()
}

#[test]
fn structs_match() {
    assert!(c_agrees(&layouts! {
        deltarule_tensor: data dtype rank shape stride;
        deltarule_args: struct_size flags q k v g beta w out cu_seqlens initial_state final_state
            read_slots write_slots has_initial_state token_states token_slots checkpoints
            checkpoint_positions checkpoint_slots a_log dt_bias faults head_mapping state_layout
            gate_activation beta_activation algorithm gate_lower_bound gate_cap state_limit scale
            padding_slot drafts layer rounding_seed;
        deltarule_context: struct_size device device_index isa stream workspace workspace_bytes
            parallel_for pool threads shared_bytes trace multiprocessors;
        deltarule_trace: on_launch user splits;
        deltarule_plan: struct_size algorithm workspace_bytes kernel;
        deltarule_drafts: struct_size log_mode parents accepted log log_pool;
        deltarule_layer: struct_size norm_activation conv_weight conv_bias conv_state norm_gate
            norm_weight norm_epsilon conv_token_states conv_checkpoints;
        deltarule_flush_args: struct_size flags state log slots accepted faults padding_slot
            state_layout reserved conv_weight conv_state rounding_seed;
        deltarule_gradients: struct_size reserved out final_state q k v g beta w a_log dt_bias
            initial_state conv_weight conv_bias conv_state norm_gate norm_weight final_conv_state
            saved;
    }));
}

#[test]
fn constants_match() {
    let claims: Vec<String> = include_str!("../src/lib.rs")
        .lines()
        .filter_map(|line| {
            let (name, rest) = line.strip_prefix("pub const ")?.split_once(':')?;
            Some(format!("{name} =={}", rest.split_once('=')?.1.trim_end_matches(';')))
        })
        .collect();
    assert!(claims.contains(&format!("DELTARULE_ISA_SM90 == {DELTARULE_ISA_SM90}")));
    assert!(c_agrees(&claims));
}

#[test]
fn the_library_has_the_crates_version() {
    // SAFETY: it returns a static string.
    let version = unsafe { std::ffi::CStr::from_ptr(deltarule_version()) };
    assert_eq!(version.to_str(), Ok(env!("CARGO_PKG_VERSION")));
}
