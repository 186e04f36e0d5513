//! Commands for `nft` that cut a test host off.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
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

/// Returns the command that blocks a test host's traffic. Its rules name the test hosts' network, and so match nothing
/// on any other host.
pub fn cut(direction: Direction, verdict: Verdict) -> String {
    let chain = |hook: &str, device: &str| {
        let action = match verdict {
            Verdict::Drop => "drop",
            // The resets that the other chain makes have to get through.
            Verdict::Reject => "tcp flags & rst == 0 reject with tcp reset",
        };
        format!("chain {hook} {{ type filter hook {hook} priority 0; {device} eth0 ip daddr 10.77.0.0/24 {action}; }};")
    };
    let incoming = if direction == Direction::Out { String::new() } else { chain("input", "iifname") };
    let outgoing = if direction == Direction::In { String::new() } else { chain("output", "oifname") };
    format!("table ip cut {{ {incoming} {outgoing} }}")
}
