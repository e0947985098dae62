__turnpoint_save() {
  set -- "$?"
  set +aefuvx
  eval "${__turnpoint_forget-}"
  unset __turnpoint_forget __turnpoint_run __turnpoint_gone
  __turnpoint_directory=$PWD
  {
    printf '#sh\nunset HOME PATH\n'
    set
    export -p
    printf 'umask %s\n' "$(umask)"
    printf 'cd -- "$__turnpoint_directory" 2>/dev/null || __turnpoint_gone=$__turnpoint_directory\n\n#end\n'
  } 2>/dev/null >|/proc/self/fd/62
  return "$1"
}
