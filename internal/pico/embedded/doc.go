// Package embedded carries pico-glm5 inside the binary, as the model that runs when none is named. Importing it
// adds 16 MB, so only the command does; the build tag nomodel leaves the model out.
package embedded
