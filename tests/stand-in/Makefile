# Builds the stand-in for CANN, and the trainer, into a relocatable tree at OUT. README.md describes the variables.

ifndef OUT
$(error set OUT to the absolute path of the directory to build into)
endif

GENERATION ?= F
PYTHON ?= python3
ARCH := $(firstword $(subst -, ,$(shell $(CC) -dumpmachine)))

VERSION_A := 8.1.RC1
VERSION_B := 8.2.RC1
VERSION_C := 8.3.RC1
VERSION_D := 8.5.0
VERSION_E := 9.0.0
VERSION_F := 9.1.0
VERSION := $(or $(VERSION_$(GENERATION)),$(error GENERATION must be one of A to F))
TORCH_VERSION := 2.13.0
LAYERED := $(filter D E F,$(GENERATION))

# The install's root and its link, both relative to Ascend.
ROOT_NAME := $(if $(LAYERED),cann-$(VERSION),ascend-toolkit/$(VERSION))
LINK_NAME := $(if $(LAYERED),cann,ascend-toolkit/latest)
ROOT := $(OUT)/Ascend/$(ROOT_NAME)
LIB := $(ROOT)/$(ARCH)-linux/lib64
DRIVER := $(OUT)/Ascend/driver/lib64
TORCH := $(OUT)/site-packages/torch
TORCH_NPU := $(OUT)/site-packages/torch_npu
OBJ := $(OUT)/obj

COMMON_FLAGS := -O2 -g -Wall -Wextra -Werror -fPIC -fvisibility=hidden -fasynchronous-unwind-tables -I. -MMD -MP \
    -D_GNU_SOURCE -DGENERATION=CANN_$(GENERATION) -DCANN_VERSION='"$(VERSION)"'
LINK_FLAGS := -Wl,-z,now,-z,defs,--no-as-needed
SYSTEM_LIBRARIES := -Wl,--as-needed -pthread -ldl -lrt -lm

ifdef SYSROOT
# The compiler would look in its own system's directories first. The old loader is named in the program, and its
# search path is inherited by every library.
SYSROOT_PATH := $(SYSROOT)/lib64:$(SYSROOT)/usr/lib64
COMMON_FLAGS += --sysroot=$(SYSROOT)
LINK_FLAGS += --sysroot=$(SYSROOT) -B$(SYSROOT)/usr/lib64 -L$(SYSROOT)/lib64 -L$(SYSROOT)/usr/lib64 -static-libgcc \
    -Wl,--disable-new-dtags,-rpath-link,$(SYSROOT_PATH)
PROGRAM_FLAGS := -Wl,--dynamic-linker,$(firstword $(wildcard $(SYSROOT)/lib64/ld-linux-*)),-rpath,$(SYSROOT_PATH)
EXCEPTIONS := common/no_exceptions.c
else
EXCEPTIONS := common/exceptions.cc
CXX_RUNTIME := -lstdc++
endif

objects = $(patsubst %,$(OBJ)/%.o,$(wildcard $1) common/support.c)
# A run path from the target's directory to CANN's libraries, given the way up to OUT.
to_cann = -Wl,-rpath,'$$ORIGIN/$1/Ascend/$(ROOT_NAME)/lib64'
RUN_PATH = -Wl,-rpath,'$$ORIGIN:$$ORIGIN/../../../$(if $(LAYERED),,../)driver/lib64'
LINK = $(CC) $(LINK_FLAGS) -Wl,-rpath-link,$(LIB):$(DRIVER):$(TORCH)/lib -o $@ $(filter %.o %.so,$^) $(RUN_PATH) \
    $(EXTRA) $(SYSTEM_LIBRARIES)

MSPTI := $(ROOT)/tools/mspti/lib64/libmspti.so
INCOMPLETE_PROFAPI := $(OUT)/spare/incomplete/libprofapi.so

.PHONY: all torch FORCE
.DELETE_ON_ERROR:

all: $(OUT)/bin/trainer $(MSPTI) $(INCOMPLETE_PROFAPI) $(DRIVER)/libdcmi.so $(OBJ)/layout

# Rewritten only when it differs, so that a change of compiler or sysroot rebuilds everything.
CONFIGURATION := $(CC) $(CXX) $(GENERATION) $(SYSROOT)
$(OBJ)/configuration: FORCE
	@mkdir -p $(@D)
	@echo '$(CONFIGURATION)' | cmp -s - $@ || echo '$(CONFIGURATION)' > $@

$(OBJ)/%.c.o: %.c Makefile $(OBJ)/configuration
	@mkdir -p $(@D)
	$(CC) -std=gnu11 $(COMMON_FLAGS) $(CFLAGS) -c $< -o $@

$(OBJ)/%.S.o: %.S Makefile $(OBJ)/configuration
	@mkdir -p $(@D)
	$(CC) $(COMMON_FLAGS) -c $< -o $@

$(OBJ)/%.cc.o: %.cc Makefile $(OBJ)/configuration
	@mkdir -p $(@D)
	$(CXX) -std=c++11 $(COMMON_FLAGS) -c $< -o $@

%.so:
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,-soname,$(@F) $(LDFLAGS)

# CANN, from the bottom up.

STAND_IN := $(LIB)/libstand_in.so
$(STAND_IN): $(call objects,common/truth.c $(EXCEPTIONS))
$(STAND_IN): private EXTRA := $(CXX_RUNTIME)

$(DRIVER)/libascend_hal.so: $(call objects,driver/*.c)
$(DRIVER)/libdcmi.so: $(call objects,dcmi/dcmi.c)
$(DRIVER)/libascend_hal.so $(DRIVER)/libdcmi.so: private RUN_PATH :=
$(LIB)/libascendalog.so: $(call objects,profapi/log.c)

$(LIB)/libprofapi.so $(INCOMPLETE_PROFAPI): $(call objects,profapi/switchboard.c profapi/markers.c) $(STAND_IN)
$(INCOMPLETE_PROFAPI): profapi/incomplete.map
$(INCOMPLETE_PROFAPI): private EXTRA := -Wl,--version-script,profapi/incomplete.map

RUNTIME := $(LIB)/libruntime.so $(LIB)/libprofapi.so $(STAND_IN)
$(LIB)/libruntime.so: $(call objects,runtime/*.c) $(LIB)/libprofapi.so $(LIB)/libascendalog.so $(STAND_IN) \
    $(DRIVER)/libascend_hal.so

ifneq ($(LAYERED),)
ACL := $(LIB)/libascendcl.so $(LIB)/libacl_rt.so
HCCL := $(LIB)/libhccl.so $(LIB)/libhcomm.so
$(LIB)/libacl_rt_impl.so: $(call objects,acl/implementation.c) $(RUNTIME)
$(LIB)/libacl_rt.so: $(call objects,acl/forwarders.c) $(LIB)/libacl_rt_impl.so
$(LIB)/libascendcl.so: $(call objects,acl/library.c) $(LIB)/libacl_rt.so
$(LIB)/libhccl.so: $(call objects,hccl/forwarders.c) $(LIB)/libhcomm.so
else
ACL := $(LIB)/libascendcl.so
HCCL := $(LIB)/libhccl.so
$(LIB)/libascendcl.so: $(call objects,acl/library.c acl/implementation.c) $(RUNTIME)
endif
$(lastword $(HCCL)): $(call objects,hccl/collectives.c hccl/communicator.c hccl/data.c) $(RUNTIME) \
    $(DRIVER)/libascend_hal.so

$(LIB)/libnnopbase.so: $(call objects,operators/executor.c operators/arguments.c) $(ACL) $(RUNTIME)
$(LIB)/libopapi.so: $(call objects,operators/second_phases.c operators/arithmetic.c operators/first_phases.c) \
    $(LIB)/libnnopbase.so
$(LIB)/libms_tools_ext.so: $(call objects,mstx/mstx.c)

$(MSPTI): $(call objects,mspti/*.c)
$(MSPTI): private RUN_PATH :=

# The small torch libraries, and the trainer.

$(TORCH)/lib/libtorch_cpu.so: $(call objects,framework/record_function.c framework/engine.c framework/work.c) $(STAND_IN)
$(TORCH_NPU)/lib/libtorch_npu.so: $(call objects,framework/task_queue.c framework/process_group.c) \
    $(TORCH)/lib/libtorch_cpu.so $(HCCL) $(ACL) $(STAND_IN)
$(TORCH)/lib/libtorch_cpu.so $(TORCH_NPU)/lib/libtorch_npu.so: \
    private RUN_PATH := $(call to_cann,../../..) -Wl,-rpath,'$$ORIGIN/../../torch/lib'

$(OUT)/bin/trainer: private RUN_PATH := $(call to_cann,..) \
    -Wl,-rpath,'$$ORIGIN/../site-packages/torch/lib:$$ORIGIN/../site-packages/torch_npu/lib'
$(OUT)/bin/trainer: $(call objects,trainer/*.c trainer/registers_$(ARCH).S) $(TORCH)/lib/libtorch_cpu.so \
    $(TORCH_NPU)/lib/libtorch_npu.so $(HCCL) $(ACL) $(LIB)/libopapi.so $(LIB)/libms_tools_ext.so $(STAND_IN)
	@mkdir -p $(@D)
	$(LINK) -pie -rdynamic $(PROGRAM_FLAGS) $(LDFLAGS)

# The links and version files of an install.

$(OBJ)/layout: Makefile $(OBJ)/configuration
	mkdir -p $(LIB) $(ROOT)/runtime $(ROOT)/compiler $(ROOT)/opp $(TORCH) $(TORCH_NPU)
	ln -sfn $(ARCH)-linux/lib64 $(ROOT)/lib64
	ln -sfn ../../tools/mspti/lib64/libmspti.so $(LIB)/libmspti.so
	printf 'package_name=Ascend-cann-toolkit\nversion=$(VERSION)\narch=$(ARCH)\nos=linux\n' \
	    > $(ROOT)/$(ARCH)-linux/ascend_toolkit_install.info
ifneq ($(LAYERED),)
	ln -sfn $(ROOT_NAME) $(OUT)/Ascend/$(LINK_NAME)
	mkdir -p $(ROOT)/share/info/runtime
	echo 'Version=$(VERSION)' > $(ROOT)/share/info/runtime/version.info
else
	rm -rf $(OUT)/Ascend/$(LINK_NAME) $(ROOT)/version.cfg
	mkdir $(OUT)/Ascend/$(LINK_NAME)
	ln -s $(addprefix ../$(VERSION)/,$(ARCH)-linux lib64 runtime compiler opp tools) $(OUT)/Ascend/$(LINK_NAME)
	echo 'toolkit_running_version=[7.7.0.1.238:$(VERSION)]' > $(OUT)/Ascend/$(LINK_NAME)/version.cfg
endif
	echo "__version__ = '$(TORCH_VERSION)'" | tee $(TORCH)/version.py > $(TORCH_NPU)/version.py
	touch $@

# What real torch_npu needs besides. The trainer loads none of it.

EMPTY_LIBRARIES := $(addprefix $(LIB)/,libge_runner.so libgraph.so libacl_tdt_channel.so)
torch: all $(EMPTY_LIBRARIES) $(LIB)/libacl_op_compiler.so $(LIB)/libaclnn_ops_infer.so $(LIB)/libmsprofiler.so

$(EMPTY_LIBRARIES): $(OBJ)/common/empty.c.o
$(LIB)/libacl_op_compiler.so: $(OBJ)/generated/imports.o $(call objects,wheel/op_compiler.c) $(ACL)
$(LIB)/libmsprofiler.so: $(OBJ)/common/empty.c.o $(ACL)
$(LIB)/libaclnn_ops_infer.so: $(OBJ)/generated/operators.o $(LIB)/libnnopbase.so

$(OBJ)/generated/interpreter: FORCE
	@mkdir -p $(@D)
	@echo '$(PYTHON)' | cmp -s - $@ || echo '$(PYTHON)' > $@

$(OBJ)/generated/imports.c $(OBJ)/generated/operators.c: $(OBJ)/generated/%.c: wheel/generate.py \
    $(OBJ)/generated/interpreter $(OBJ)/wheel/op_compiler.c.o $(ACL) $(HCCL) $(RUNTIME) $(LIB)/libopapi.so
	$(PYTHON) wheel/generate.py $* $(filter %.o %.so,$^) > $@

# There are about a thousand operators, which take long to optimise.
$(OBJ)/generated/%.o: $(OBJ)/generated/%.c
	$(CC) -std=gnu11 $(COMMON_FLAGS) -O0 -g0 -c $< -o $@

-include $(wildcard $(OBJ)/*/*.d)
