package install

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/safednn/safednn/internal/driver"
)

// oldestDriver is the first driver release that runs each supported CUDA.
var oldestDriver = map[int]int{12: 525, 13: 580}

// lastForOldGPUs is the last cuDNN that runs on GPUs before sm_75, and only when it is built for CUDA 12.
const lastForOldGPUs release = 91099

func (s *stack) describe() string {
	return fmt.Sprintf("cuDNN %v for CUDA %s (%q)", release(s.cudnn.Version), cudaName(s.cudnn.CUDA), s.chosen.file)
}

// fitsModule checks that cuDNN was built for a CUDA that this module supports.
func (s *stack) fitsModule() *problem {
	if s.major() >= 12 {
		return nil
	}
	return &problem{what: s.describe() + " is too old: a build for CUDA 12 or 13 is needed", fix: getCuDNN.command(s.chosen.file, 12)}
}

// fitsDriver checks that the driver runs cuDNN's CUDA. Any driver runs every minor version of its major one.
func (s *stack) fitsDriver() *problem {
	runs := s.cuda.Version / 1000
	if runs >= s.major() {
		return nil
	}
	fix := fmt.Sprintf("install an NVIDIA driver for CUDA %d", s.major())
	if oldest, ok := oldestDriver[s.major()]; ok {
		fix = fmt.Sprintf("install NVIDIA driver %d or later", oldest)
	}
	if runs >= 12 {
		fix += fmt.Sprintf(", or cuDNN for CUDA %d: %s", runs, getCuDNN.command(s.chosen.file, runs))
	}
	return &problem{
		what: fmt.Sprintf("the driver is too old for %s: it runs up to CUDA %s (%q)", s.describe(), cudaName(s.cuda.Version), s.cuda.Path),
		fix:  fix,
	}
}

// fitsGPU checks that cuDNN and NVRTC have code for a GPU. Without this check the driver would spend minutes
// compiling cuDNN's kernels for a newer one, and then fail.
func (s *stack) fitsGPU(gpu driver.Info) *problem {
	sm := gpu.Capability
	name := fmt.Sprintf("%s (sm_%d)", gpu.Name, sm)
	major := s.cuda.Version / 1000
	switch {
	case sm < 50:
		return &problem{what: name + " is too old for any cuDNN 9, which needs sm_50", fix: `use a newer GPU, or open "cpu"`}
	case sm < 75 && (release(s.cudnn.Version) > lastForOldGPUs || s.major() > 12):
		return &problem{
			what: fmt.Sprintf("%s is too old for %s, which needs sm_75", name, s.describe()),
			fix:  "install cuDNN 9.10 for CUDA 12: pip install 'nvidia-cudnn-cu12==9.10.*' nvidia-cuda-nvrtc-cu12",
		}
	case s.cudnn.MaxCapability > 0 && sm/10 > s.cudnn.MaxCapability/10: // code for sm_120 also runs on sm_121
		return &problem{
			what: fmt.Sprintf("%s is too new for %s, which knows GPUs up to sm_%d", name, s.describe(), s.cudnn.MaxCapability),
			fix:  getCuDNN.command(s.chosen.file, major),
		}
	case !slices.Contains(s.nvrtc.Capabilities, sm):
		return &problem{
			what: fmt.Sprintf("NVRTC %s (%q) cannot compile for %s, only for %v", cudaName(s.nvrtc.Version), s.nvrtc.Path, name, s.nvrtc.Capabilities),
			fix:  getNVRTC.command(s.nvrtc.Path, s.major()),
		}
	}
	return nil
}

// product is a library's packages. In their names N stands for CUDA's major version.
type product struct{ title, pip12, pip, conda, apt string }

var (
	getCuDNN = product{"cuDNN", "nvidia-cudnn-cu12 nvidia-cuda-nvrtc-cu12", "nvidia-cudnn-cuN 'nvidia-cuda-nvrtc==N.*'", "'cudnn>=9'", "libcudnn9-cuda-N"}
	getNVRTC = product{"NVRTC", "nvidia-cuda-nvrtc-cu12", "'nvidia-cuda-nvrtc==N.*'", "cuda-nvrtc", "cuda-nvrtc-N-MINOR"}
	getBLAS  = product{"cuBLASLt", "nvidia-cublas-cu12", "'nvidia-cublas==N.*'", "libcublas", "libcublas-N-MINOR"}
)

// command returns what installs the product afresh, with the package manager that path seems to belong to.
// With no major version it takes CUDA 12, which every supported driver runs.
func (p product) command(path string, major int) string {
	major = cmp.Or(major, 12)
	command := "pip install --upgrade --force-reinstall " + p.pip
	switch {
	case !strings.Contains(path, "-packages/") && strings.HasPrefix(path, "/usr/"), strings.HasPrefix(path, "/lib/"):
		command = "sudo apt-get install --reinstall " + p.apt
	case !strings.Contains(path, "-packages/") && inCondaPrefix(path):
		command = "conda install -c conda-forge --force-reinstall " + p.conda + " cuda-version=N"
	case major == 12:
		command = "pip install --upgrade --force-reinstall " + p.pip12
	}
	minor := map[int]int{12: 9}[major]
	return strings.NewReplacer("MINOR", fmt.Sprint(minor), "N", fmt.Sprint(major)).Replace(command)
}

func inCondaPrefix(path string) bool {
	return path != "" && find("conda-meta", filepath.Dir(path), filepath.Dir(filepath.Dir(path))) != ""
}
