# scripts/packager/rpm.py fills this in. The files are ready, and go in as they are.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w4.gzdio
%global _binary_filedigest_algorithm 8
%global _buildhost localhost
%global use_source_date_epoch_as_buildtime 1

Name: jobacct
Version: @VERSION@
Release: 1
Summary: @SUMMARY@
License: @LICENSE@
Group: Applications/System
Packager: @MAINTAINER@
AutoReqProv: no
Requires: (@PYTHONS@)
Requires: (libbpf.so.1()(64bit) or libbpf.so.0()(64bit))
Requires: libc.so.6(GLIBC_@GLIBC@)(64bit), libgcc_s.so.1()(64bit), libstdc++.so.6()(64bit)
Requires: coreutils, findutils, grep, sed

%description
@DESCRIPTION@

%install
cp -al %{_topdir}/files/usr %{buildroot}

# Not in post, when the files that only the old version had are still there.
%posttrans
/usr/lib/jobacct/maintain installed

%preun
[ "$1" != 0 ] || /usr/lib/jobacct/maintain removing

%postun
if [ "$1" = 0 ]; then
@REMOVED@
fi

%transfiletriggerin -- /usr/bin/python3 /usr/sbin/slurmd /usr/sbin/slurmctld /usr/bin/srun
cat > /dev/null
/usr/lib/jobacct/maintain host-changed

%transfiletriggerpostun -- /usr/bin/python3
cat > /dev/null
[ ! -x /usr/lib/jobacct/maintain ] || /usr/lib/jobacct/maintain host-changed

%files
/usr/bin/jobacct
/usr/bin/jobacct-python
/usr/lib/jobacct
/usr/lib/systemd/system/*.service
/usr/share/jobacct
/usr/share/bash-completion/completions/jobacct
/usr/share/zsh/site-functions/_jobacct
%doc /usr/share/man/man1/*
%dir /usr/share/doc/jobacct
%doc /usr/share/doc/jobacct/*.md
%doc /usr/share/doc/jobacct/docs
%doc /usr/share/doc/jobacct/examples
%license /usr/share/doc/jobacct/copyright

%changelog
* @DATE@ @MAINTAINER@ - @VERSION@-1
- See CHANGELOG.md.
