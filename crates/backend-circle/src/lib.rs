//! Writes the graphlathe IR as Circle.
