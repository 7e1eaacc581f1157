//! The ids of nodes, values and blocks: positions in the arenas of a graph.

macro_rules! ids {
    ($($id:ident => $entity:literal),*) => {$(
        #[doc = concat!("Names a [`", $entity, "`](crate::", $entity, "): `graph[id]`. It is never reused.")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $id(std::num::NonZeroU32);

        impl $id {
            pub(crate) const fn new(index: usize) -> $id {
                $id(std::num::NonZeroU32::MIN.saturating_add(index as u32))
            }

            /// A dense number, for side tables.
            pub fn index(self) -> usize {
                self.0.get() as usize - 1
            }
        }
    )*};
}

ids!(NodeId => "Node", ValueId => "Value", BlockId => "Block");
