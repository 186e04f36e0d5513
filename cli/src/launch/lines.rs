//! Labels the lines of one rank's stream, and merges them with those of other ranks.
//!
//! A line is held until it is whole, so that ranks do not mix their text. The exception is a line that redraws itself
//! with a carriage return, as a progress bar does.

/// A longer line is broken here, so that a rank cannot make the launcher buffer without limit.
const MAX_LINE_BYTES: usize = 1 << 20;

/// The rank whose unfinished line is the last thing in the merged output, if any is.
pub(super) type OpenLine = Option<usize>;

pub(super) struct Labeller {
    rank: usize,
    /// The text since the last line feed or carriage return.
    text: Vec<u8>,
    /// How much of `text` has been written.
    shown: usize,
    /// Whether the current line has had a carriage return.
    redraws: bool,
}

impl Labeller {
    pub fn new(rank: usize) -> Self {
        Self { rank, text: Vec::new(), shown: 0, redraws: false }
    }

    /// Takes more of the stream, and returns what to add to the merged output. Empty input ends the stream.
    pub fn push(&mut self, input: &[u8], open: &mut OpenLine) -> Vec<u8> {
        let (mut out, mut rest) = (Vec::new(), input);
        while let Some(piece) = rest.split_inclusive(|byte| b"\r\n".contains(byte)).next() {
            let is_crlf = rest[piece.len() - 1..].starts_with(b"\r\n");
            let (text, end) = match piece.split_last() {
                Some((b'\r' | b'\n', text)) => (text, &rest[text.len()..][..1 + usize::from(is_crlf)]),
                _ => (piece, &[][..]),
            };
            self.text.extend(text);
            self.redraws |= end == b"\r";
            rest = &rest[text.len() + end.len()..];
            match end {
                [] if self.text.len() >= MAX_LINE_BYTES => self.write(b"\n", open, &mut out),
                [] if !self.redraws => {}
                _ => self.write(end, open, &mut out),
            }
        }
        if input.is_empty() && (self.redraws || !self.text.is_empty()) {
            self.write(b"\n", open, &mut out);
        }
        out
    }

    /// Writes the text that has not been shown yet, and then `end`.
    fn write(&mut self, end: &[u8], open: &mut OpenLine, out: &mut Vec<u8>) {
        let (is_own, ends_line) = (*open == Some(self.rank), end.ends_with(b"\n"));
        // If another rank has written since this one's last redraw, that needs no end any more.
        if is_own || !self.redraws || self.shown < self.text.len() {
            if !is_own {
                // Progress bars share a line, as they would with no launcher.
                out.extend(open.map(|_| if self.redraws { b'\r' } else { b'\n' }));
                self.shown = 0;
            }
            if self.shown == 0 && !(self.redraws && self.text.is_empty()) {
                out.extend(format!("[{}] ", self.rank).bytes());
            }
            out.extend(self.text[self.shown..].iter().chain(end));
            *open = (!ends_line).then_some(self.rank);
        }
        self.text.truncate(if end.is_empty() { usize::MAX } else { 0 });
        (self.shown, self.redraws) = (self.text.len(), self.redraws && !ends_line);
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case::lines(&[(0, "a\n\nb"), (1, "c\r\n"), (0, "d\n")], "[0] a\n[0] \n[1] c\r\n[0] bd\n")]
    #[case::held(&[(0, "a")], "")]
    #[case::ended(&[(0, "a"), (0, ""), (1, "b\n"), (1, "")], "[0] a\n[1] b\n")]
    #[case::return_first(&[(0, "\r1%"), (0, "\r2"), (0, "%")], "[0] 1%\r[0] 2%")]
    #[case::return_last(&[(0, "1%\r"), (0, "2%\r"), (0, "\n")], "[0] 1%\r[0] 2%\r\n")]
    #[case::two_bars(&[(0, "\ra"), (1, "\rb"), (0, "\n"), (1, "")], "[0] a\r[1] b\n")]
    #[case::a_line_between(&[(0, "\ra"), (1, "b\n"), (0, "c"), (0, "\n")], "[0] a\n[1] b\n[0] ac\n")]
    fn lines_stay_whole_and_redraws_come_at_once(#[case] writes: &[(usize, &str)], #[case] expected: &str) {
        let (mut labellers, mut open) = ([0, 1].map(Labeller::new), None);
        let merged = writes.iter().flat_map(|&(rank, text)| labellers[rank].push(text.as_bytes(), &mut open));
        assert_eq!(String::from_utf8(merged.collect()).unwrap(), expected);
    }
}
