package device

// Sum adds every rank's Part to Residual. All ranks get the same bits, so they go on to choose the same experts and
// positions.
type Sum struct {
	Site
	Part, Residual Buffer
	// Idle says that this rank has no part of the sum, so Part is not read.
	Idle bool
	// Overwrite puts the sum in Residual in place of adding it.
	Overwrite bool
}

// Gather sets Out, on every rank, to all the ranks' In side by side.
type Gather struct {
	Site
	In, Out Buffer
	// Widths holds the width of each rank's In. None is zero.
	Widths []int
	// Rank is the index of this rank's.
	Rank int
}

// A Group is one rank's way to reach the others through the host. Every rank makes the same calls in the same order,
// and each returns when all have made it. An error means that the group is broken for good, and names the rank at
// fault where that is known.
type Group interface {
	Rank() int
	Size() int
	// Exchange gives every rank what each one passed, by rank. It allocates, so it is for setting up: GPUs use it to
	// find each other, and then talk directly.
	Exchange(mine []byte) ([][]byte, error)
	// Sum replaces the values with their sum over the ranks.
	Sum(values []float32) error
}
