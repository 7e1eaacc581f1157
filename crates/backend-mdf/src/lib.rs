//! Writes the graphlathe IR as ModECI MDF.
