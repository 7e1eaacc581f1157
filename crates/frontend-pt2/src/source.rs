//! The line of Python that a node came from.

use graphlathe_ir::{Name, name};
use serde::Deserialize;

/// One frame of a stack trace. Empty if the trace names none.
#[derive(Default, Deserialize)]
#[serde(from = "String")]
pub struct SourceLine {
    /// Such as `model.py:41`.
    pub place: Option<Name>,
    code: Name,
}

impl SourceLine {
    /// The place, then the code.
    pub fn quoted(&self) -> Option<String> {
        let place = self.place.as_ref()?;
        Some(if self.code.is_empty() {
            place.to_string()
        } else {
            format!("{place}: {}", self.code)
        })
    }
}

/// Takes the innermost frame that is not PyTorch's own, which is the same for every Linear.
impl From<String> for SourceLine {
    fn from(trace: String) -> SourceLine {
        let frames = || trace.rsplit("File \"").filter_map(|frame| frame.split_once("\", line "));
        let in_torch = |path: &str| path.split(['/', '\\']).any(|folder| folder == "torch");
        let chosen = frames().find(|(path, _)| !in_torch(path)).or_else(|| frames().next());
        let Some((path, rest)) = chosen else { return SourceLine::default() };
        let file = path.rsplit(['/', '\\']).next().unwrap_or(path);
        let number = rest.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
        let code = rest.lines().nth(1).unwrap_or_default().trim();
        SourceLine { place: Some(name!("{file}:{number}")), code: code.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::SourceLine;

    #[test]
    fn takes_the_innermost_frame_outside_torch() {
        let own = "File \"C:\\nets\\net.py\", line 41, in forward\n    y = self.fc(x)\n  ";
        let torch =
            "File \"/lib/torch/nn/linear.py\", line 134, in forward\n    return F.linear(x)";
        let quoted = |trace: String| SourceLine::from(trace).quoted();
        assert_eq!(quoted(format!("{own}{torch}")).unwrap(), "net.py:41: y = self.fc(x)");
        assert_eq!(quoted(torch.into()).unwrap(), "linear.py:134: return F.linear(x)");
        assert_eq!(quoted("no frame".into()), None);
    }
}
