//! Which opsets came out under which IR version.

use crate::dialect::NEWEST_OPSET;

/// Each IR version, with the newest opset of the standard and the ML dialect that came out under it.
pub const RELEASES: [(i64, i64, i64); 12] = [
    (3, 8, 1),
    (4, 9, 1),
    (5, 10, 1),
    (6, 11, 2),
    (7, 14, 2),
    (8, 18, 3),
    (9, 20, 4),
    (10, 22, 5),
    (11, 23, 5),
    (12, 24, 5),
    (13, 27, 5),
    (14, NEWEST_OPSET, i64::MAX),
];
