//! Makes a failing episode as short as it can.

/// Leaves out ever shorter runs of words, for as long as the rest still fails.
pub fn shrink(mut words: Vec<String>, mut fails: impl FnMut(&[String]) -> bool) -> Vec<String> {
    let mut run = words.len().div_ceil(2).max(1);
    loop {
        let (before, mut start) = (words.len(), 0);
        while start < words.len() {
            let rest = [&words[..start], &words[(start + run).min(words.len())..]].concat();
            if fails(&rest) {
                words = rest;
            } else {
                start += run;
            }
        }
        if run == 1 && words.len() == before {
            return words;
        }
        run = run.min(words.len()).div_ceil(2).max(1);
    }
}
