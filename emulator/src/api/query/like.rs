//! SQL's `LIKE`, whose wildcards Dataverse also honours in OData's string functions.

use crate::api::value::fold;
use std::ops::RangeInclusive;

pub(super) struct Pattern(Vec<Piece>);

enum Piece {
    AnyText,
    /// One character that is in these ranges or, if `negated`, in none.
    One {
        ranges: Vec<RangeInclusive<char>>,
        negated: bool,
    },
}

impl Pattern {
    pub(super) fn new(pattern: &str) -> Self {
        let pattern: String = fold(pattern).collect();
        let (mut characters, mut pieces) = (pattern.chars(), Vec::new());
        while let Some(character) = characters.next() {
            pieces.push(match character {
                '%' => Piece::AnyText,
                '_' => Piece::One { ranges: Vec::new(), negated: true },
                '[' => class(&characters.by_ref().take_while(|&c| c != ']').collect::<Vec<_>>()),
                plain => Piece::One { ranges: vec![plain..=plain], negated: false },
            });
        }
        Self(pieces)
    }

    /// Backtracks only to the latest `%`, so no pattern takes exponential time.
    pub(super) fn matches(&self, text: &str) -> bool {
        let text: Vec<char> = fold(text).collect();
        let (mut piece, mut at, mut retry) = (0, 0, None);
        while let Some(character) = text.get(at) {
            (piece, at) = match (self.0.get(piece), retry) {
                (Some(Piece::AnyText), _) => *retry.insert((piece + 1, at)),
                (Some(Piece::One { ranges, negated }), _)
                    if ranges.iter().any(|range| range.contains(character)) != *negated =>
                {
                    (piece + 1, at + 1)
                }
                (_, Some((piece, at))) => *retry.insert((piece, at + 1)),
                (_, None) => return false,
            };
        }
        self.0.iter().skip(piece).all(|piece| matches!(piece, Piece::AnyText))
    }
}

/// Reads what stands between `[` and `]`.
fn class(members: &[char]) -> Piece {
    let negated = members.first() == Some(&'^');
    let (mut rest, mut ranges) = (&members[usize::from(negated)..], Vec::new());
    while let [low, '-', high, tail @ ..] | [low @ high, tail @ ..] = rest {
        ranges.push(*low..=*high);
        rest = tail;
    }
    Piece::One { ranges, negated }
}
