__turnpoint_save() {
  local __turnpoint_status=$? __turnpoint_name __turnpoint_all __turnpoint_names=() -
  set +aefuvx
  builtin eval "${__turnpoint_forget-}" 2>/dev/null
  builtin compgen -v >|/proc/self/fd/62
  builtin mapfile -t __turnpoint_all </proc/self/fd/62
  for __turnpoint_name in "${__turnpoint_all[@]}"; do
    case $__turnpoint_name in
      BASH_ENV) __turnpoint_names+=(BASH_ENV) ;;
      # The shell's own, which each new shell sets for itself.
      _ | __turnpoint_* | BASH | BASH_* | BASHOPTS | BASHPID | COMP_WORDBREAKS | DIRSTACK) ;;
      EPOCHREALTIME | EPOCHSECONDS | EUID | FUNCNAME | GROUPS | HISTCMD | LINENO | OPTIND) ;;
      PIPESTATUS | PPID | PWD | RANDOM | SECONDS | SHELLOPTS | SHLVL | SRANDOM | UID) ;;
      *) __turnpoint_names+=("$__turnpoint_name") ;;
    esac
  done
  {
    builtin printf 'cd -- %q 2>/dev/null || __turnpoint_gone=%q\n' "$PWD" "$PWD"
    builtin printf 'unset -v HOME PATH OLDPWD\n'
    builtin umask -p
    builtin shopt -p extglob
    builtin declare -p "${__turnpoint_names[@]}"
    builtin declare -f
    builtin printf '\n#end\n'
  } 2>/dev/null >|/proc/self/fd/62
  return "$__turnpoint_status"
}
