//! Commands for `nft` that cut a test host off.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    In,
    Out,
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Drop,
    Reject,
}

pub const HEAL: &str = "delete table ip cut";

/// Only a test host has an address in this network, so the rules match nothing anywhere else.
pub fn cut(way: Way, verdict: Verdict) -> String {
    let chain = |hook: &str, device: &str| {
        let action = match verdict {
            Verdict::Drop => "drop",
            // The resets that the other chain makes have to get through.
            Verdict::Reject => "tcp flags & rst == 0 reject with tcp reset",
        };
        format!("chain {hook} {{ type filter hook {hook} priority 0; {device} eth0 ip daddr 10.77.0.0/24 {action}; }};")
    };
    let incoming = if way == Way::Out { String::new() } else { chain("input", "iifname") };
    let outgoing = if way == Way::In { String::new() } else { chain("output", "oifname") };
    format!("table ip cut {{ {incoming} {outgoing} }}")
}
