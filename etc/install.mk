# Installing and packaging. The top Makefile includes this.

LIBDIR ?= $(PREFIX)/lib
SYSCONFDIR ?= /etc
SHARE = $(PREFIX)/share
UNITS := rpcstack.service rpcstack@.service rpcstack.socket
CONFIGURATION = $(DESTDIR)$(SYSCONFDIR)/rpcstack/rpcstack.ini

# SOURCE:DESTINATION for each file, so that install and uninstall cannot disagree.
EXECUTABLES = $(BUILD)/rpcstack:$(PREFIX)/bin/rpcstack \
	$(foreach agent,$(wildcard $(AGENTS)),$(agent):$(PREFIX)/libexec/rpcstack/$(notdir $(agent)))
COPIES = $(BUILD)/librpcstack.a:$(LIBDIR)/librpcstack.a $(BUILD)/$(SONAME):$(LIBDIR)/$(SONAME) \
	$(foreach file,$(wildcard include/rpcstack/*.h),$(file):$(PREFIX)/$(file)) \
	$(foreach page,$(wildcard man/*.[1-8]),$(page):$(SHARE)/man/man$(subst .,,$(suffix $(page)))/$(notdir $(page))) \
	$(foreach file,LICENSE README.md etc/rpcstack.ini etc/systemd/device.ini $(wildcard etc/ci/* etc/*.sbatch),$(file):$(SHARE)/doc/rpcstack/$(notdir $(file))) \
	$(foreach file,$(wildcard $(BUILD)/boards/licences/*),$(file):$(SHARE)/doc/rpcstack/licences/$(notdir $(file))) \
	etc/rpcstack.bash:$(SHARE)/bash-completion/completions/rpcstack \
	etc/systemd/rpcstack.sysusers:$(PREFIX)/lib/sysusers.d/rpcstack.conf
TEMPLATES = etc/rpcstack.pc:$(LIBDIR)/pkgconfig/rpcstack.pc \
	$(foreach unit,$(UNITS),etc/systemd/$(unit):$(PREFIX)/lib/systemd/system/$(unit))
# FUNCTION:PAGE for each function of the C library.
MANUAL_LINKS = $(shell grep -o '^\.F[no] rpcstack_[a-z_]*' man/*.3 | sed 's|man/\(.*\):.F. \(.*\)|\2:\1|' | sort -u)
# The dynamic linker does not look under a private prefix by itself.
RUN_PATH = $(if $(filter /usr /usr/local,$(PREFIX)),, -Wl,-rpath,$${libdir})
FILL_IN = sed -e 's|@RUN_PATH@|$(RUN_PATH)|; s|@PREFIX@|$(PREFIX)|; s|@LIBDIR@|$(LIBDIR)|; s|@VERSION@|$(VERSION)|' \
	-e 's|@LIBRARIES@|$(CLIENT_LIBRARIES)|; s|/usr/bin/|$(PREFIX)/bin/|; s|/etc/|$(SYSCONFDIR)/|'

.PHONY: install uninstall dist deb wheel

# Only an administrator's install, or a package's, has a use for the system's configuration.
install: all
	@set -e; for pair in $(EXECUTABLES); do install -D $${pair%%:*} "$(DESTDIR)$${pair#*:}"; done; \
	for pair in $(COPIES); do install -D -m 644 $${pair%%:*} "$(DESTDIR)$${pair#*:}"; done; \
	for pair in $(TEMPLATES); do \
		$(FILL_IN) $${pair%%:*} | install -D -m 644 /dev/stdin "$(DESTDIR)$${pair#*:}"; done
	@for pair in $(MANUAL_LINKS); do echo ".so man3/$${pair#*:}" >"$(DESTDIR)$(SHARE)/man/man3/$${pair%:*}.3"; done
	@ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/librpcstack.so"
	@case "$(PREFIX)" in /usr | /usr/local) \
		[ -e "$(CONFIGURATION)" ] || install -D -m 644 etc/systemd/rpcstack.ini "$(CONFIGURATION)"; \
		[ -n "$(DESTDIR)" ] || ldconfig;; esac
	@echo "Installed under $(DESTDIR)$(PREFIX)$(if $(filter-out $(wildcard $(AGENTS)),$(AGENTS)),; run \`make boards\` first to install the agents for --ssh and --adb)"

# A configuration that was edited stays.
uninstall:
	@for pair in $(EXECUTABLES) $(COPIES) $(TEMPLATES) :$(LIBDIR)/librpcstack.so; do \
		rm -f "$(DESTDIR)$${pair#*:}"; done
	@for pair in $(MANUAL_LINKS); do rm -f "$(DESTDIR)$(SHARE)/man/man3/$${pair%:*}.3"; done
	@rm -rf "$(DESTDIR)$(PREFIX)/libexec/rpcstack" "$(DESTDIR)$(SHARE)/doc/rpcstack/licences"
	@case "$(PREFIX)" in /usr | /usr/local) \
		if cmp -s etc/systemd/rpcstack.ini "$(CONFIGURATION)"; then rm "$(CONFIGURATION)"; fi;; esac
	@rmdir "$(DESTDIR)$(PREFIX)/include/rpcstack" "$(DESTDIR)$(SHARE)/doc/rpcstack" 2>/dev/null || true

dist:
	@mkdir -p $(BUILD)
	git archive --prefix=rpcstack-$(VERSION)/ -o $(BUILD)/rpcstack-$(VERSION).tar.gz HEAD

wheel:
	RPCSTACK_PORTABLE=1 $(PYTHON) -m pip wheel -q --no-deps -w $(BUILD) ./src/python

DEB = $(BUILD)/deb
DEB_DOC = $(DEB)/root/usr/share/doc/rpcstack
MAINTAINER ?= The rpcstack maintainers <maintainers@rpcstack.invalid>
FILL_IN_DEB = sed "s/@VERSION@/$(VERSION)/; s/@MAINTAINER@/$(MAINTAINER)/; s/@DATE@/$$(date -R)/"
deb: boards
	rm -rf $(DEB)/root
	$(MAKE) -s -j$$(nproc) install PREFIX=/usr DESTDIR=$(DEB)/root
	cd $(DEB)/root/usr && strip bin/rpcstack lib/$(SONAME) && strip --strip-debug lib/librpcstack.a
	gzip -9n $(DEB)/root/usr/share/man/*/*
	rm $(DEB_DOC)/LICENSE $(DEB_DOC)/licences/*GPL*
	install -m 644 etc/debian/copyright $(DEB_DOC)
	$(FILL_IN_DEB) etc/debian/changelog | gzip -9n >$(DEB_DOC)/changelog.gz
	install -D -m 644 etc/debian/lintian-overrides $(DEB)/root/usr/share/lintian/overrides/rpcstack
	mkdir -p $(DEB)/root/DEBIAN $(DEB)/debian && touch $(DEB)/debian/control
	cd etc/debian && cp -p conffiles postinst prerm shlibs triggers $(abspath $(DEB))/root/DEBIAN
	depends=$$(cd $(DEB) && dpkg-shlibdeps -O root/usr/bin/rpcstack) && $(FILL_IN_DEB) etc/debian/control | sed \
		"s/@ARCHITECTURE@/$$(dpkg --print-architecture)/; s/@DEPENDS@/$${depends#*=}/" >$(DEB)/root/DEBIAN/control
	dpkg-deb --root-owner-group --build $(DEB)/root $(BUILD)
