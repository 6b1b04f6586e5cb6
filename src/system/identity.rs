//! The names that identify this machine and its user. They are read so that records can omit them.

/// The environment variables in which Unix, Windows and `sudo` put the user's name.
const USER_VARIABLES: [&str; 4] = ["USER", "USERNAME", "LOGNAME", "SUDO_USER"];

/// Who runs this process, and on which machine.
pub struct Identity {
    /// The home folder. It is `None` if that is `/`, which identifies nobody.
    pub home: Option<String>,
    /// Every name that the user goes by. A name may be listed more than once.
    pub user_names: Vec<String>,
    pub host_name: Option<String>,
}

impl Identity {
    pub fn detect() -> Self {
        let mut user_names = Vec::new();
        for variable in USER_VARIABLES {
            if let Ok(name) = std::env::var(variable) {
                user_names.push(name);
            }
        }

        let mut home = None;
        if let Some(folder) = dirs::home_dir()
            && folder.parent().is_some()
        {
            home = Some(folder.to_string_lossy().into_owned());
            // A home folder is usually named after its user.
            if let Some(name) = folder.file_name().and_then(|name| name.to_str()) {
                user_names.push(name.to_owned());
            }
        }
        Self { home, user_names, host_name: sysinfo::System::host_name() }
    }
}
